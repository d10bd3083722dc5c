"""From a trained model to an ONNX file that has been checked against it."""
