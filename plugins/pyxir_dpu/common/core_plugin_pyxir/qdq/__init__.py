"""The Q/DQ form: standard ONNX, as the XINT8 configuration of amd-quark writes it."""
