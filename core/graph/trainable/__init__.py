"""Records both modes of a model and generates a trainable module, for `trace` and `quantize`."""
