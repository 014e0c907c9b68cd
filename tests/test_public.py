"""The public surface is a promise. After a deliberate change: python -m tests.test_public > tests/public.txt"""

import ast
import dataclasses
import enum
import functools
import inspect
import textwrap
import typing
from pathlib import Path

import zoo
import zoo.harness
import zoo.integrations.transformers

PACKAGES = (zoo, zoo.models, zoo.kernels, zoo.harness, zoo.integrations.transformers)
LISTING = Path(__file__).with_name("public.txt")
# Users get these from zoo. Their constructors take private types, and are not promised.
MADE_BY_ZOO = (zoo.Cache, zoo.Model, zoo.Processor, zoo.StoredFeatures)


def is_zoos(thing):
    return thing.__module__.partition(".")[0] == "zoo"


def exports():
    return {f"{package.__name__}.{name}": getattr(package, name) for package in PACKAGES for name in package.__all__}


def members(kind):
    """The public methods and properties that zoo defines on a class, in its private bases too."""
    every = {name: own for base in reversed(kind.__mro__) if is_zoos(base) for name, own in vars(base).items()}
    return {
        name: own
        for name, own in sorted(every.items())
        if (name == "__call__" or not name.startswith("_")) and (is_property(own) or inspect.isroutine(own))
    }


def is_property(member):
    return isinstance(member, (property, functools.cached_property))


@functools.cache
def definition(kind):
    return ast.parse(textwrap.dedent(inspect.getsource(kind))).body[0]


def attributes(kind):
    """The public names that its methods assign to `self`."""
    nodes = (node for base in kind.__mro__ if is_zoos(base) for node in ast.walk(definition(base)))
    stored = (node for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store))
    return sorted({node.attr for node in stored if ast.unparse(node.value) == "self" and node.attr[0] != "_"})


def documented(thing):
    """A class is read from its source, since `dataclass` fills in a missing docstring."""
    return bool(ast.get_docstring(definition(thing)) if inspect.isclass(thing) else thing.__doc__)


def signature(function):
    """Names, kinds and defaults, with `**options` spelt out. Annotations print differently in each Python."""
    parameters = []
    for own in inspect.signature(function).parameters.values():
        if typing.get_origin(own.annotation) is typing.Unpack:
            names = typing.get_args(own.annotation)[0].__annotations__
            parameters += [inspect.Parameter(name, own.KEYWORD_ONLY, default=None) for name in names]
        elif own.name != "self" and not own.name.startswith("_"):
            parameters.append(own.replace(annotation=own.empty))
    return str(inspect.Signature(parameters))


def describe_class(name, kind):
    bases = [base.__name__ for base in kind.__mro__[1:] if not is_zoos(base) or base in exports().values()]
    promised = [base for base in bases if base in ("Module", "Mapping") or base.endswith("Error")]
    constructed = kind not in MADE_BY_ZOO and inspect.isfunction(kind.__init__) and is_zoos(kind.__init__)
    yield f"class {name}{signature(kind) if constructed else ''}" + "".join(f" < {base}" for base in promised)
    if issubclass(kind, enum.Enum):
        yield from (f"{name}.{member.name}" for member in kind)
    elif not dataclasses.is_dataclass(kind):
        yield from (f"{name}.{own}" for own in attributes(kind))
    for own, member in members(kind).items():
        yield f"{name}.{own}{'' if is_property(member) else signature(getattr(kind, own))}"


def listing():
    for name, thing in exports().items():
        if inspect.isclass(thing):
            yield from describe_class(name, thing)
        elif not inspect.ismodule(thing):
            yield name + signature(thing)
            if not inspect.isroutine(thing):  # An op.
                yield from (
                    f"{name}.{own}{signature(getattr(thing, own))}" for own in members(type(thing)) if own[0] != "_"
                )


def test_every_public_name_has_a_docstring_of_its_own():
    things = exports()
    kinds = {own if inspect.isclass(own) else type(own) for own in things.values()}
    for kind in filter(is_zoos, kinds):
        things |= {getattr(own, "fget", own).__qualname__: own for own in members(kind).values()}
    assert sorted(name for name, thing in things.items() if not documented(thing)) == []


def test_names_and_signatures_are_those_that_were_promised():
    assert list(listing()) == LISTING.read_text().splitlines(), __doc__


if __name__ == "__main__":
    print(*listing(), sep="\n")
