"""From the model's sites to the operators of a file."""
