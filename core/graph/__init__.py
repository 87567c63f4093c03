"""Records a model as a graph. Private to the core."""

__all__: list[str] = []
