"""What the protocols share: reading a body, refusing what is not supported, and the parts of a response."""

import abc
import json
import uuid
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from zoo.model import Model
from zoo.replies.reply import Piece
from zoo.server.errors import ApiError
from zoo.server.events import Event, Events
from zoo.server.served import GenerationRequest, Served, Work

Json = dict[str, Any]
# Some clients keep every number as a float.
Integer = Annotated[int, BeforeValidator(lambda x: int(x) if isinstance(x, float) and x.is_integer() else x)]
RunTask = Callable[[Callable[[Model], Any]], Any]  # has a task done with the model, and returns its result

# These fields are hints and bookkeeping, which change no reply here.
OPENAI_BOOKKEEPING = frozenset({
    "user", "metadata", "client_metadata", "service_tier", "safety_identifier", "request_id",
    "prompt_cache_key", "prompt_cache_retention", "prompt_cache_options",
})  # fmt: skip


def refuse_unsupported(
    fields: Mapping[str, Any] | None, accepted: Collection[str], prefix: str = "", neutral: Mapping[str, Any] = {}
) -> None:
    """Refuses a key that is not `accepted`, unless it is null or has its `neutral` value."""
    for key, value in (fields or {}).items():
        if value is not None and key not in accepted and value != neutral.get(key):
            name = f"{prefix}{key:.60}"
            only = f", except as {json.dumps(neutral[key])}" if key in neutral else ""
            raise ApiError(400, f"{name} is not supported{only}", "unsupported_parameter", name)


def new_id(prefix: str) -> str:
    return f"{prefix}{uuid.uuid4().hex}"


def with_one_system_message(messages: Sequence[Json]) -> list[Json]:
    """Joins the system messages with which a conversation begins, since Qwen3.5's template takes only one."""
    count = next((i for i, x in enumerate(messages) if x["role"] not in ("system", "developer")), len(messages))
    parts: list[Any] = []
    for message in messages[:count]:
        content = message["content"]
        parts += ["\n\n"] * bool(parts) + (content if isinstance(content, list) else [content])
    return [{"role": "system", "content": parts}] * bool(count) + list(messages[count:])


class Part(BaseModel):
    model_config = ConfigDict(extra="allow", strict=True)


class Body(Part):
    ignored: ClassVar[Collection[str]] = OPENAI_BOOKKEEPING
    neutral: ClassVar[Mapping[str, Any]] = {}  # options that are taken with the one value that describes what zoo does

    model: str | None = None

    @classmethod
    def parse(cls, body: bytes | str) -> Self:
        try:
            parsed = cls.model_validate_json(body)
        except ValidationError as error:
            deepest = max(error.errors(), key=lambda found: len(found["loc"]))  # It is of the type that was meant.
            path = [str(step) for step in deepest["loc"] if "[" not in str(step)]
            where = ".".join(path) or "the body"
            raise ApiError(400, f"{where:.100}: {deepest['msg']:.300}", param=path[0] if path else None) from error
        parsed.check()
        return parsed

    def check(self) -> None:
        refuse_unsupported(self.model_extra, self.ignored, neutral=self.neutral)


class Response(abc.ABC):
    """The answer to one request for generation. Its messages are what a stream sends, as JSON or as they are."""

    names_its_events: ClassVar[bool] = True  # by their "type"

    def start(self) -> Iterable[Json]:
        return ()

    @abc.abstractmethod
    def messages(self, event: Event) -> Iterable[Json]: ...

    def end(self) -> Iterable[Json | str]:
        return ()

    @abc.abstractmethod
    def failure(self, error: ApiError) -> Iterable[Json]:
        """The last messages of a stream that an error ends."""

    @abc.abstractmethod
    def whole(self, events: Sequence[Event]) -> Json: ...

    def from_pieces(self, pieces: Iterable[tuple[int, Piece]]) -> Json:
        events = Events(is_streamed=False)
        return self.whole([events.of(index, piece) for index, piece in pieces])


class GenerationBody(Body, abc.ABC):
    stream: bool | None = None

    @abc.abstractmethod
    def request(self) -> GenerationRequest: ...

    @abc.abstractmethod
    def response(self, served: Served, work: Work) -> Response: ...


class QueryBody(Body, abc.ABC):
    """A request that is answered without generating."""

    runs_the_model: ClassVar[bool] = False

    @abc.abstractmethod
    def answer(self, served: Served, run: RunTask) -> Json: ...
