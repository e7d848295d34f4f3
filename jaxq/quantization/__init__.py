"""Making a `QuantizedTensor`.

`planning` and `given` check the arguments. `from_floats` fits scales with `tensor_fitting`, rounds,
and hands the parts to `assembly`, where `from_codes` also starts.
"""
