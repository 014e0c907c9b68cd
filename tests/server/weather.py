"""A tool, a call of it and a typed answer, for every client."""

import json

import pydantic


class Place(pydantic.BaseModel):
    city: str


class Forecast(pydantic.BaseModel):
    degrees: int


def call(city="Oslo", name="weather"):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {json.dumps({"city": city})}}}\n</tool_call>'


FUNCTION = {"name": "weather", "description": "Looks it up.", "parameters": Place.model_json_schema()}
TOOLS = [{"type": "function", "function": FUNCTION}]
ANSWER = '{"degrees": 7}'
LONG_NAME = "Llanfair " * 50
TOO_LONG = "x" * 5000
