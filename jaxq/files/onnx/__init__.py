"""ONNX files: `outline` parses one, `model` reads its tensors, and `weights` finds the codes."""
