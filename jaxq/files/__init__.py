"""Saving quantized trees, and reading those that other tools wrote.

`loading` picks a reader. A reader only translates a layout onto `QuantizedTensor`.
"""
