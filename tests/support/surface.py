"""The public names and their signatures. `python surface.py FILE` writes those of a release."""

import importlib
import inspect
import json
import re
import sys
from pathlib import Path

PLUGINS = [f"core_plugin_{name}" for name in ("dpuv1", "dpuv2", "finn", "llm", "pyxir", "qonnx", "standard", "tflite")]


def public_names():
    """The dotted path and the value of all that an `__all__` lists. A listed module is public too."""
    found, pending = {}, [importlib.import_module(name) for name in ("core", "core.backend.onnx", *PLUGINS)]
    for module in pending:
        for name in module.__all__:
            value = getattr(module, name)
            if inspect.ismodule(value):
                pending.append(value)
            else:
                found[f"{module.__name__}.{name}"] = value
    return found


def parameters(value):
    """Each as `kind name=default`, or None for what has no signature."""
    try:
        found = inspect.signature(value).parameters.values()
    except (TypeError, ValueError):
        return None
    return [f"{x.kind.name} {x.name}" + ("" if x.default is x.empty else f"={_shown(x.default)}") for x in found]


def _shown(default):
    """Of a spec, the type and the first field: later fields may be added."""
    return re.sub(r"^(\w+\([^,]*),.*", r"\1)", repr(default))


def surface():
    found = {}
    for path, value in public_names().items():
        found[path] = parameters(value)
        for base in reversed(value.__mro__) if inspect.isclass(value) else ():
            if base.__module__.startswith("core"):
                for name in [*vars(base), *vars(base).get("__annotations__", ())]:
                    member = getattr(value, name, None)
                    if not name.startswith("_"):
                        found[f"{path}.{name}"] = parameters(member) if inspect.isroutine(member) else None
    return found


if __name__ == "__main__":
    lines = [f"{json.dumps(path)}: {json.dumps(each)}" for path, each in sorted(surface().items())]
    Path(sys.argv[1]).write_text("{\n" + ",\n".join(lines) + "\n}\n")
