"""Folders that other libraries quantized. `methods` lists the readers, one module for each."""
