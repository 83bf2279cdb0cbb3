"""The public names and signatures are a promise. public_api.txt may grow, but no line may break.

To record an addition: python tests/test_public_api.py > tests/public_api.txt
"""

import dataclasses
import dis
import importlib
import inspect
import itertools
import tomllib
import typing
from pathlib import Path

import pydantic

from stackllm._client.client import CallOptions

MODULES = ("", ".middleware", ".providers", ".testing", ".otlp", ".mcp", ".gateway")
DUNDERS = ("__call__", "__aenter__", "__enter__", "__aiter__", "__iter__", "__add__")


def signature(function):
    """Without annotations, which print differently from one Python to the next."""
    parameters = [
        p.replace(annotation=p.empty, default=shown(p.default))
        for p in inspect.signature(function).parameters.values()
        if p.name not in ("self", "cls")
    ]
    return str(inspect.Signature(parameters)).replace("Ellipsis", "...")


def shown(default):
    plain = isinstance(default, int | float | str | None) or default == ()
    return default if plain or default is inspect.Parameter.empty else ...


def describe_function(name, function):
    return f"{'async ' if inspect.iscoroutinefunction(function) else ''}{name}{signature(function)}"


def describe_class(name, cls):
    bases = [base.__name__ for base in cls.__bases__ if issubclass(base, Exception)]
    if issubclass(cls, pydantic.BaseModel):
        fields = (f + ("" if i.is_required() else "=...") for f, i in cls.model_fields.items())
        yield f"{name}(*, {', '.join(fields)})"
    elif typing.is_typeddict(cls):
        yield f"{name}: {' '.join(cls.__annotations__)}"
    elif bases:
        yield f"{name} < {' '.join(bases)}: {getattr(cls, 'category', '')}".rstrip()
    else:
        own = inspect.isfunction(cls.__init__) and not getattr(cls, "_is_protocol", False)
        yield f"{name}{signature(cls.__init__) if own else '()'}"
    if dataclasses.is_dataclass(cls):
        public = (field.name for field in dataclasses.fields(cls) if field.name[0] != "_")
        yield f"{name}: {' '.join(public)}".rstrip()
    ours = [base for base in reversed(cls.__mro__) if base.__module__.startswith("stackllm")]
    members = {key: value for base in ours for key, value in vars(base).items()}
    for key, value in sorted(members.items()):
        if key.startswith(("_", "model_")) and key not in DUNDERS:
            continue
        function = getattr(value, "__func__", value)
        if inspect.isfunction(function):
            yield describe_function(f"{name}.{key}", function)
        elif inspect.isdatadescriptor(value) or hasattr(value, "attrname"):
            yield f"{name}.{key}"
    if found := attributes(cls, ours):
        yield f"{name} has {' '.join(found)}"


def attributes(cls, bases):
    """Public class variables, and whatever a method assigns to `self`, that no other line shows."""
    names = set()
    for base in bases:
        names |= {*vars(base), *inspect.get_annotations(base)}
        for function in filter(inspect.isfunction, vars(base).values()):
            steps = dis.get_instructions(function)
            for load, store in itertools.pairwise(steps):
                loaded = load.argval[-1] if load.opname.count("FAST") == 2 else load.argval
                if store.opname == "STORE_ATTR" and loaded == "self":
                    names.add(store.argval)
    if typing.is_typeddict(cls):
        return []
    names -= {*getattr(cls, "model_fields", ()), *getattr(cls, "__dataclass_fields__", ())}
    return sorted(
        name
        for name in names
        if not name.startswith(("_", "model_"))
        and not hasattr(inspect.getattr_static(cls, name, None), "__get__")
    )


def describe():
    seen = set()
    for module in (importlib.import_module(f"stackllm{suffix}") for suffix in MODULES):
        for key in sorted(module.__all__):
            name, value = f"{module.__name__}.{key}", getattr(module, key)
            if id(value) not in seen and inspect.isclass(value):
                yield from describe_class(name, value)
            elif id(value) not in seen and inspect.isfunction(value):
                yield describe_function(name, value)
            else:
                yield name
            seen.add(id(value))
    yield f"a call's **options: {' '.join(CallOptions.__annotations__)}"


def test_the_public_api_is_the_recorded_one():
    recorded = Path(__file__).with_name("public_api.txt").read_text("utf-8")
    assert list(describe()) == recorded.splitlines()


def test_the_version_is_the_packages():
    project = tomllib.loads(Path(__file__).parents[1].joinpath("pyproject.toml").read_text())
    assert importlib.import_module("stackllm").__version__ == project["project"]["version"]


if __name__ == "__main__":
    print(*describe(), sep="\n")
