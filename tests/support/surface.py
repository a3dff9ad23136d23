"""Describes the package's public Python interface: modules, names, members and parameters."""

import ast
import dataclasses
import importlib
import inspect
from pathlib import Path

import msgspec


def parameters(thing):
    """Return each parameter as `name`, `name=`, `*args` or `**kwargs`, with a bare `*` before keywords."""
    found = []
    for parameter in inspect.signature(thing).parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and not any(p.startswith("*") for p in found):
            found.append("*")
        stars = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, "")
        found.append(stars + parameter.name + "=" * (parameter.default is not parameter.empty))
    return found


def has_constructor(cls):
    built = issubclass(cls, (msgspec.Struct, tuple)) or dataclasses.is_dataclass(cls)
    return built or inspect.isfunction(vars(cls).get("__init__"))


def _defined(body):
    for node in body:
        if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)):
            yield node.name, node
        elif isinstance(node, (ast.Assign, ast.AnnAssign)):
            for target in getattr(node, "targets", None) or [node.target]:
                yield from ((n.id, node) for n in ast.walk(target) if isinstance(n, ast.Name))


def _signature(thing):
    callable_ = inspect.isfunction(thing) or (inspect.isclass(thing) and has_constructor(thing))
    return " ".join(parameters(thing)) if callable_ else None


def describe(package: Path):
    """Return {module: {name or Class.member: its parameters, or None if it is not called}}."""
    modules = {}
    for path in sorted(package.rglob("*.py")):
        module = ".".join(path.relative_to(package.parent).with_suffix("").parts).removesuffix(".__init__")
        if module.endswith("__main__"):
            continue
        loaded, names = importlib.import_module(module), modules.setdefault(module, {})
        for name, node in _defined(ast.parse(path.read_text()).body):
            if name.startswith("_"):
                continue
            thing = getattr(loaded, name)
            names[name] = _signature(thing)
            for member, _ in _defined(node.body) if isinstance(node, ast.ClassDef) else ():
                if not member.startswith("_") and hasattr(thing, member):
                    names[f"{name}.{member}"] = _signature(getattr(thing, member))
    return modules
