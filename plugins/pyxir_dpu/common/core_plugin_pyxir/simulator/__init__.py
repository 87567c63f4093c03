"""Runs a file of PyXIR's dialect in integers. It knows only the file, and uses nothing else of the plugin."""

from core_plugin_pyxir.simulator.execution import simulate

__all__ = ["simulate"]
