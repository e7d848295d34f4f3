"""Saving quantized trees, and reading those that other tools wrote.

A reader only translates a layout onto `QuantizedTensor`. That of a kind of file has a line in
`sources.READERS`, and that of a `quant_method` one in `hugging_face.methods.READERS`.
"""
