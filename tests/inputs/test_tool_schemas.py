import enum
import json
from typing import Annotated, Any, Literal

import pytest
from transformers.utils import get_json_schema

import zoo
from zoo.inputs.tool_schemas import read_tools


class Unit(enum.Enum):
    CELSIUS = "c"
    KELVIN = 0


def weather(city: str, unit: Unit, days: int | None = None, detail: Literal["low", "high"] = "low") -> float:
    """Look up the weather.

    It may be wrong.

    Args:
        city (str): Where, such as
            Zürich. Note: no postal codes.

        unit:
            The scale.
        days: How far ahead (choices: [1, 7])
        detail: How much

    Returns:
        The temperature,
        rounded.

    Raises:
        ValueError: If it is not known.
    """


def shapes(
    a: list[dict[str, float]], b: tuple[int, str], c: str | int | None, d: list[int] | str, e: Any, f: dict, g: "list"
) -> Unit:
    """Take every kind of type.
    Args:
    a: One
    b: Two
    c: Three
    d: Four
    e: Five
    f: Six
    g: Seven (Choices: [" x ", "y"])
    """


def now():
    """Tell the time."""


class Clock:
    def wait(self, seconds: Annotated[float, "note"] = 1.0) -> "Clock":
        """Wait.

        Args:
            seconds: How long.
        """


@pytest.mark.parametrize("function", [weather, shapes, now, Clock.wait, Clock().wait])
def test_a_function_gets_transformers_schema_in_its_order(function):
    assert json.dumps(read_tools([function])) == json.dumps([get_json_schema(function)])


def unhinted(city):
    """Args:
    city: Where.
    """


def undescribed(city: str):
    """Look."""


def unusual(clock: Clock):
    """Look.

    Args:
        clock: Which.
    """


@pytest.mark.parametrize(
    ("tool", "message"),
    [
        (lambda: 1, "no docstring"),
        (unhinted, "unhinted.*city has no type hint"),
        (undescribed, 'no line "city: ..."'),
        (unusual, "JSON has no type for.*Clock"),
        (Clock, "tool 0 is"),
        ({"type": "web_search"}, "web_search"),
    ],
)
def test_a_tool_that_cannot_be_described_is_refused_by_name(tool, message):
    with pytest.raises(zoo.InputError, match=message):
        read_tools([tool])
