"""From an exported file to FINN's builder. `script.py` and `steps.py` are copied out, and run beside FINN."""
