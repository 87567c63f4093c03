"""What the runtimes' int8 kernels compute, in torch. Each function gives steps of its output, which are not clamped."""
