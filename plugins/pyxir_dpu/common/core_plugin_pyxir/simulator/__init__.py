"""Runs a file of either form in integers. It knows only the file, and uses nothing else of the plugin."""

from core_plugin_pyxir.simulator.execution import simulate

__all__ = ["simulate"]
