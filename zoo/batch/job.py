"""From rows to results. A row's fault costs only that row."""

import contextlib
import dataclasses
import json
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from zoo.batch.results import Result, result_of
from zoo.batch.rows import ECHOED_KEYS, Row
from zoo.engine.job import Job
from zoo.errors import InputError
from zoo.extraction.job import reason_for
from zoo.extraction.manifest import find
from zoo.extras import require_extra
from zoo.inputs.pictures import MediaLimits
from zoo.inputs.prompt_forms import with_system_message
from zoo.model import Model
from zoo.replies.as_json import reply_fields
from zoo.replies.reply import Piece
from zoo.server.errors import ApiError

Pieces = Sequence[tuple[int, Piece]]
Finish = Callable[[Pieces], dict[str, Any]]  # gives the fields of a result

_SOURCE_KEYS = ("image", "video", "image_url", "video_url", "url", "path")


@dataclass(frozen=True)
class BatchJob:
    model: Model
    name: str
    folder: Path  # that the paths in rows start from
    options: Mapping[str, Any]  # of `generate`, for rows that do not say
    system: str | None

    def run(self, rows: Iterable[Row]) -> Generator[Result, None, None]:
        """Yields a result for each row, as they end."""
        with contextlib.closing(self.model._driver.outcomes(map(self._start, rows))) as outcomes:
            for (row, finish), outcome in outcomes:
                if isinstance(outcome, Exception):
                    yield _failure(row, outcome)
                elif finish:
                    yield result_of(row, finish(outcome) | {"error": None}, None)

    def _start(self, row: Row) -> tuple[tuple[Row, Finish | None], Job | Exception | None]:
        try:
            if row.fault:
                raise InputError(row.fault)
            job, finish = self._start_openai(row.fields) if row.is_openai else self._start_plain(row.fields)
        except Exception as error:
            return (row, None), error
        return (row, finish), job

    def _start_plain(self, fields: Mapping[str, Any]) -> tuple[Job, Finish]:
        request = {key: value for key, value in fields.items() if key not in ECHOED_KEYS and value is not None}
        system = request.pop("system", self.system)
        for key in request.keys() & {"images", "videos"}:
            request[key] = self._located(request[key])
        for key in request.keys() & {"prompt", "messages"}:
            request[key] = self._with_located_media(request[key])
        job = self.model._job_of_request(request, self.options, system)
        return job, _plain_fields

    def _start_openai(self, fields: Mapping[str, Any]) -> tuple[Job | None, Finish]:
        require_extra("serve", "a row in OpenAI's format", "fastapi")
        from zoo.server.policy import Policy
        from zoo.server.protocols import BODY_OF_ROUTE
        from zoo.server.protocols.base import GenerationBody, QueryBody, new_id
        from zoo.server.served import Served

        url, given = fields.get("url"), fields.get("body")
        if not (isinstance(url, str) and url in BODY_OF_ROUTE and isinstance(given, dict)):
            raise InputError(f'such a row needs an object as its "body", and a "url" among {", ".join(BODY_OF_ROUTE)}')
        if unknown := fields.keys() - {"custom_id", "method", "url", "body"}:
            raise InputError(f'{min(unknown)!r:.60} stands beside "body", and options belong in it')
        if issubclass(BODY_OF_ROUTE[url], QueryBody):
            given = {key: self._with_located_items(value) for key, value in given.items()}
        body = BODY_OF_ROUTE[url].parse(json.dumps(given))
        # The rows are the user's own, so they may name any file and be of any size.
        policy = Policy(media=MediaLimits(), max_request_tokens=None, allow_urls=True, allow_files=[Path("/")])
        served = Served(self.model, self.name, policy, self.options)

        def wrapped(answer: dict[str, Any]) -> dict[str, Any]:
            return {"response": {"status_code": 200, "request_id": new_id("req_"), "body": answer}}

        if isinstance(body, QueryBody):
            answer = body.answer(served, lambda task: task(self.model))
            return None, lambda _: wrapped(answer)
        assert isinstance(body, GenerationBody)
        request = body.request()
        if request.messages is not None:
            messages = self._with_located_media(list(request.messages))
            messages = with_system_message(self.system, messages, None, None) if self.system else messages
            request = dataclasses.replace(request, messages=messages)
        work = served.prepare(request)
        response = body.response(served, work)
        return work.job(self.model), lambda pieces: wrapped(response.from_pieces(pieces))

    def _with_located_media(self, messages: Any) -> Any:
        if not isinstance(messages, list):
            return messages
        return [
            {**message, "content": [x if isinstance(x, str) else self._located(x) for x in message["content"]]}
            if isinstance(message, dict) and isinstance(message.get("content"), list)
            else message
            for message in messages
        ]

    def _with_located_items(self, value: Any) -> Any:
        """The inputs of embedding and reranking are texts, or mappings that may have media."""
        if isinstance(value, list):
            return list(map(self._with_located_items, value))
        return self._located(value) if isinstance(value, dict) else value

    def _located(self, source: Any) -> Any:
        """Returns a source of media, or a part that has one, with its paths taken from the input's folder."""
        if isinstance(source, list):
            return list(map(self._located, source))
        if isinstance(source, dict):
            return {key: self._located(value) if key in _SOURCE_KEYS else value for key, value in source.items()}
        return str(find(source, self.folder)) if isinstance(source, str) and 0 < len(source) < 4096 else source


def _plain_fields(pieces: Pieces) -> dict[str, Any]:
    reply = pieces[-1][1].reply
    assert reply
    return reply_fields(reply, with_prompt_ids=False)


def _failure(row: Row, error: Exception) -> Result:
    reason = str(error) if isinstance(error, ApiError) else reason_for(error)
    if not row.is_openai:
        return result_of(row, {"error": reason}, reason)
    refusal = ApiError.of(error)
    code = refusal.code or refusal.for_openai()["error"]["type"]
    return result_of(row, {"response": None, "error": {"code": code, "message": reason}}, reason)
