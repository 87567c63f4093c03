"""The `gguf` target."""
