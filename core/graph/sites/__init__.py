"""Describes each call of a recorded model, with its grids, shapes and neighbours."""
