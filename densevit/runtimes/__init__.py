"""Runs exported graphs in OpenVINO or ONNX Runtime. Neither is imported until it is needed."""
