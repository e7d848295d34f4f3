"""Whole models: choosing what to quantize, reporting on it, calibrating and sharding."""
