"""The steps from a float model's program to a quantized one."""
