"""The verbs, each in the module of its name. Import them from `core`."""
