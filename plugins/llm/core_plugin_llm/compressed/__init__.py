"""The `compressed_tensors` target."""
