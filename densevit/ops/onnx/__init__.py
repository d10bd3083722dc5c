"""The forms that operations take in an exported graph: standard ONNX operators, and no count that depends on
the data. Sizes are tensors here, as the tracer gives them."""
