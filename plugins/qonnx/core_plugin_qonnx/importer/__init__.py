"""Reads a QONNX file into a trainable model. Start at `conversion.py`.

Pickled models name the classes of `model.py` and `modules.py`, so these stay where they are.
"""
