"""The API reference: a Griffe extension for what the source alone does not tell, and a MkDocs hook that checks it."""

import importlib
import inspect
import logging
import re
from pathlib import Path

import attrs
import griffe

ROOT = Path(__file__).resolve().parents[2]
# A module that one of these lists in its `__all__` is public too.
PUBLIC = ["core", "core.backend.onnx", *sorted(path.parent.name for path in ROOT.glob("plugins/**/py.typed"))]

log = logging.getLogger("mkdocs.hooks.reference")


def public_names():
    """The dotted path and the value of every public name."""
    found = {name: importlib.import_module(name) for name in PUBLIC}
    pending = list(found.values())
    while pending:
        module = pending.pop()
        for name in module.__all__:
            value = found[f"{module.__name__}.{name}"] = getattr(module, name)
            if inspect.ismodule(value):
                pending.append(value)
    return found


def on_env(env, config, files):
    """Warns, and so fails a strict build, if a public name has no entry."""
    anchors = {id for file in files.documentation_pages() for id in re.findall(r' id="([\w.]+)"', file.page.content)}
    names = public_names()
    for path, value in names.items():
        # A package that repeats the names of its public submodules shows them there alone.
        package, _, name = path.rpartition(".")
        homes = [f"{module}.{name}" for module in names if module.rpartition(".")[0] == package]
        if path not in anchors and not any(home in anchors and names.get(home) is value for home in homes):
            log.warning("The public name %s is in no page of docs/api/.", path)


class RuntimeSignatures(griffe.Extension):
    """Gives attrs classes their constructor, and shows a name that is assigned a function as that function."""

    def on_package(self, *, pkg, **kwargs):
        for path, value in public_names().items():
            if path.partition(".")[0] != pkg.name or inspect.ismodule(value):
                continue
            try:
                member = pkg.modules_collection[path]
                member = member.final_target if member.is_alias else member
            except griffe.AliasResolutionError:  # its own package is not loaded yet, and gets its turn
                continue
            if member.is_attribute and inspect.isroutine(value):
                function = _function(member.name, value)
                function.docstring = member.docstring or griffe.Docstring(inspect.getdoc(value) or "", parent=function)
                member.parent.set_member(member.name, function)
            elif member.is_class and attrs.has(value) and "__init__" not in member.members:
                member.set_member("__init__", _function("__init__", value))
            elif member.docstring is None:  # which would hide it
                member.docstring = griffe.Docstring("", parent=member)


def _function(name, value):
    signature = inspect.signature(value)
    fields = {field.alias: field for field in attrs.fields(value)} if attrs.has(value) else {}
    parameters = (
        [griffe.Parameter("self", kind=griffe.ParameterKind.positional_or_keyword)] if name == "__init__" else []
    )
    for each in signature.parameters.values():
        parameters.append(
            griffe.Parameter(
                each.name,
                annotation=_annotation(fields[each.name].type if fields else each.annotation),
                kind=griffe.ParameterKind[each.kind.name.lower()],
                default=_default(each, fields),
            )
        )
    returns = None if name == "__init__" else _annotation(signature.return_annotation)
    return griffe.Function(name, parameters=griffe.Parameters(*parameters), returns=returns)


def _default(parameter, fields):
    if parameter.default is attrs.NOTHING:
        made = fields[parameter.name].default
        return "..." if made.takes_self else repr(made.factory())
    return None if parameter.default is parameter.empty else repr(parameter.default)


def _annotation(annotation):
    """Without the modules' names, as in the source."""
    if annotation is inspect.Parameter.empty:
        return None
    text = annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)
    return re.sub(r"(\w+\.)+(?=\w)", "", text)
