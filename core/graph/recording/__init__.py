"""Records and runs a model's eval mode, for export, `ptq` and `summary`."""
