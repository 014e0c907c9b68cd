"""Code, commands and requests that worked with the first release still do.

`public_first_release.txt` and `flags_first_release.txt` record that release. Never regenerate or edit them.
"""

import ast
import pickle
import re
from dataclasses import dataclass
from pathlib import Path

import click
import httpx
import pytest

import zoo
from tests.server import running
from tests.test_public import listing
from zoo.cli import main

FIRST_NAMES = Path(__file__).with_name("public_first_release.txt").read_text().splitlines()
FIRST_FLAGS = dict(
    line.split(":") for line in Path(__file__).with_name("flags_first_release.txt").read_text().splitlines()
)
FIRST_ROUTES = [
    ("GET", "/health"),
    ("GET", "/v1/models"),
    ("GET", "/v1/models/{model}"),
    ("POST", "/v1/chat/completions"),
    ("POST", "/v1/completions"),
]
LINE = re.compile(r"(?P<keyword>class )?(?P<name>[\w.]+)(?P<signature>\(.*\))?(?P<bases>(?: < \w+)*)")


@dataclass(frozen=True)
class Parameter:
    kind: str
    position: int | None = None
    default: str | None = None  # as source text; None if the parameter has no default


@dataclass(frozen=True)
class Entry:
    kind: str
    bases: list[str]
    parameters: dict[str, Parameter] | None  # None if the listing gives no signature


def parse_signature(signature):
    """The parameters by name. `*args` and `**kwargs` are under `*` and `**`, since no caller can use their names."""
    source = re.sub(r"=(<[^<>]*>)", lambda match: f"={match[1]!r}", signature)  # A default such as <factory>.
    arguments = ast.parse(f"def function{source}: ...").body[0].args
    positional = arguments.posonlyargs + arguments.args
    defaults = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults
    parameters = {}
    for position, (argument, default) in enumerate(zip(positional, defaults, strict=True)):
        kind = "positional-only" if argument in arguments.posonlyargs else "positional or keyword"
        parameters[argument.arg] = Parameter(kind, position, default and ast.unparse(default))
    for argument, default in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True):
        parameters[argument.arg] = Parameter("keyword-only", None, default and ast.unparse(default))
    if arguments.vararg:
        parameters["*"] = Parameter("variadic", len(positional))
    if arguments.kwarg:
        parameters["**"] = Parameter("variadic")
    return parameters


def parse_listing(lines):
    entries = {}
    for line in lines:
        match = LINE.fullmatch(line)
        assert match, f"cannot read {line!r}"
        kind = "class" if match["keyword"] else "function" if match["signature"] else "attribute"
        parameters = parse_signature(match["signature"]) if match["signature"] else None
        entries[match["name"]] = Entry(kind, re.findall(r"\w+", match["bases"]), parameters)
    return entries


def parameter_breaks(old_parameters, new_parameters):
    for name, old in old_parameters.items():
        new = new_parameters.get(name)
        if new is None:
            yield f"lost the parameter {name}"
        elif new.kind != old.kind:
            yield f"{name} was {old.kind}, and is {new.kind}"
        elif new.position != old.position:
            yield f"{name} moved from position {old.position} to {new.position}"
        elif old.default is not None and new.default != old.default:
            yield f"the default of {name} was {old.default}, and is {new.default or 'gone'}"
    for name, new in new_parameters.items():
        if name not in old_parameters and new.default is None and new.kind != "variadic":
            yield f"the new parameter {name} is required"


def entry_breaks(old, new):
    if new is None:
        yield "is gone"
    elif new.kind != old.kind:
        yield f"changed from {old.kind} to {new.kind}"
    else:
        yield from (f"lost the base {base}" for base in old.bases if base not in new.bases)
        if old.parameters is not None:
            yield from parameter_breaks(old.parameters, new.parameters or {})


def breaks(old_lines, new_lines):
    """Each way in which the new listing would break code that was written for the old one."""
    new_entries = parse_listing(new_lines)
    return [
        f"{name}: {problem}"
        for name, old in parse_listing(old_lines).items()
        for problem in entry_breaks(old, new_entries.get(name))
    ]


def test_the_public_names_are_compatible_with_the_first_release():
    assert breaks(FIRST_NAMES, listing()) == []


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        ("f(a)", "g(a)", "f: is gone"),
        ("C.size", "C.size()", "C.size: changed from attribute to function"),
        ("f(a, b=1)", "f(a)", "f: lost the parameter b"),
        ("f(*, a=1)", "f(*, b=1)", "f: lost the parameter a"),
        ("f(a, **options)", "f(a)", "f: lost the parameter **"),
        ("class C(a)", "class C", "C: lost the parameter a"),
        ("f(a, b)", "f(b, a)", "f: a moved from position 0 to 1"),
        ("f(a, b=1)", "f(a, c=2, b=1)", "f: b moved from position 1 to 2"),
        ("f(a, *rest)", "f(a, b=1, *rest)", "f: * moved from position 1 to 2"),
        ("f(a, b=1)", "f(a, *, b=1)", "f: b was positional or keyword, and is keyword-only"),
        ("f(a)", "f(a, /)", "f: a was positional or keyword, and is positional-only"),
        ("f(a)", "f(a, b)", "f: the new parameter b is required"),
        ("f(a)", "f(a, *, b)", "f: the new parameter b is required"),
        ("f(a=1)", "f(a=True)", "f: the default of a was 1, and is True"),
        ("f(*, a=None)", "f(*, a)", "f: the default of a was None, and is gone"),
        ("class C(a=<factory>)", "class C(a=())", "C: the default of a was '<factory>', and is ()"),
        ("class E < ZooError < ValueError", "class E < ZooError", "E: lost the base ValueError"),
    ],
)
def test_the_checker_catches_a_break(old, new, problem):
    assert problem in breaks([old], [new])


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("f(a, *, b=1)", "f(a, c=2, *, d=3, b=1)"),
        ("f(a)", "f(a=1, *rest, **options)"),
        ("f(**options)", "f(*, a=1, **others)"),
        ("class E < ZooError", "class E(message='') < InputError < ZooError"),
    ],
)
def test_the_checker_allows_additions(old, new):
    assert breaks([old], [new, "added(a)"]) == []


@pytest.mark.parametrize("command_line", FIRST_FLAGS)
def test_a_command_keeps_the_flags_of_the_first_release(command_line):
    context = click.Context(main, **main.context_settings)
    for name in command_line.split()[1:]:
        command = context.command.get_command(context, name)
        assert command, f"{command_line} is gone"
        context = click.Context(command, context, **command.context_settings)
    flags = {flag for option in context.command.get_params(context) for flag in option.opts + option.secondary_opts}
    assert set(FIRST_FLAGS[command_line].split()) - flags == set()


def test_the_server_keeps_the_routes_of_the_first_release(text_model):
    with running.thread(text_model) as url, httpx.Client(base_url=url.removesuffix("/v1"), trust_env=False) as client:
        model = client.get("/v1/models").json()["data"][0]["id"]

        def is_served(method, path):
            return client.request(method, path.format(model=model)).status_code not in (404, 405)

        assert [route for route in FIRST_ROUTES if not is_served(*route)] == []
        assert not is_served("GET", "/v1/missing")
        assert not is_served("DELETE", "/health")


def test_a_reply_that_the_first_release_pickled_opens():
    reply = pickle.loads(Path(__file__).with_name("reply_first_release.pickle").read_bytes())
    assert reply == zoo.Reply("Hi", "", [5], "stop", 3, [zoo.ToolCall("f", {}, "id")])
