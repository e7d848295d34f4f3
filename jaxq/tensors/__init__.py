"""`QuantizedTensor`, and the parts that describe one."""
