"""One request, from its body to its last byte. It ends as soon as the client leaves."""

import asyncio
import contextlib
import dataclasses
import json
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from concurrent.futures import Executor
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.responses import Response as HttpResponse
from starlette.types import Message, Receive, Scope, Send

from zoo.engine.job import Job
from zoo.model import Model
from zoo.replies.reply import Piece
from zoo.server.errors import ApiError
from zoo.server.events import Events
from zoo.server.protocols.base import Body, GenerationBody, Json, QueryBody, Response
from zoo.server.service import Service

Result = TypeVar("Result")

_BODY_SECONDS = 60
_CLIENT_LEFT = 499  # the status that such a request is counted under
_SMALL_BODY = 1 << 16  # bytes, which take less time to parse than to hand to a thread


class _AbandonedError(BaseException):
    """Ends the work on a thread once the client has left. It is no `Exception`, so that nothing reports it."""


def error_response(path: str, error: ApiError) -> JSONResponse:
    body = error.for_anthropic() if path.startswith("/v1/messages") else error.for_openai()
    return JSONResponse(body, error.status, error.headers)


class Exchange(HttpResponse):
    def __init__(self, service: Service, route: str, body_type: type[Body]) -> None:
        super().__init__()
        self._service, self._route, self._body_type = service, route, body_type
        self._served = dataclasses.replace(service.served, require_wanted=self._require_wanted)
        self._arrival = time.monotonic()
        self._streamed: Response | None = None  # once its stream has begun
        self._has_ended = False

    def _require_wanted(self) -> None:
        if self._has_ended:
            raise _AbandonedError

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, status = self._service, 200
        self._send_to_client = send
        service.open_requests += 1
        try:
            await self._serve(Request(scope, receive))
        except ClientDisconnect:
            status = _CLIENT_LEFT
        except Exception as cause:
            error = ApiError.of(cause)
            status = error.status
            with contextlib.suppress(ClientDisconnect):
                if self._streamed:
                    await self._send_messages(self._streamed.failure(error), last=True)
                else:
                    await error_response(self._route, error)(scope, receive, send)
        finally:
            self._has_ended = True
            service.open_requests -= 1
            service.metrics.requests.labels(self._route, status).inc()
            service.metrics.request_seconds.labels(self._route).observe(time.monotonic() - self._arrival)

    async def _serve(self, request: Request) -> None:
        policy = self._served.policy
        if self._service.open_requests > policy.max_queue:
            raise ApiError(429, f"{policy.max_queue} requests are open (--max-queue); try again", "queue_full")
        try:
            data = await self._unless_interrupted(asyncio.wait_for(policy.body(request), _BODY_SECONDS))
        except TimeoutError as error:
            raise ApiError(408, f"the body did not arrive within {_BODY_SECONDS} seconds") from error
        whole = await self._unless_interrupted(self._answer(data), request.receive())
        if self._streamed:
            await self._send_messages(self._streamed.end(), last=True)
        else:
            await HttpResponse(whole, media_type="application/json")(request.scope, request.receive, self._send)

    async def _unless_interrupted(self, work: Awaitable[Result], *disconnect: Awaitable[Any]) -> Result:
        tasks = [asyncio.ensure_future(x) for x in (work, self._service.out_of_time.wait(), *disconnect)]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
        if tasks[0] in done:
            return tasks[0].result()
        await asyncio.gather(tasks[0], return_exceptions=True)
        if tasks[1] in done:
            raise ApiError(503, "the server is shutting down; try again", "shutting_down")
        raise ClientDisconnect

    async def _on(self, threads: Executor | None, work: Callable[[], Result]) -> Result:
        return await asyncio.get_running_loop().run_in_executor(threads, work)

    async def _answer(self, data: bytes) -> bytes | None:
        """Returns the whole response, unless it was streamed."""
        service, parse = self._service, self._body_type.parse
        body = parse(data) if len(data) <= _SMALL_BODY else await self._on(service.readers, lambda: parse(data))
        if isinstance(body, GenerationBody):
            return await self._generate(body)
        assert isinstance(body, QueryBody)
        threads = service.retrievers if body.runs_the_model else service.readers
        return await self._on(threads, lambda: _encoded(body.answer(self._served, self._run_task)))

    def _run_task(self, task: Callable[[Model], Result]) -> Result:
        self._require_wanted()
        return self._service.background.call(task).result()

    async def _generate(self, body: GenerationBody) -> bytes | None:
        service, served = self._service, self._served
        work = await self._on(service.readers, lambda: served.prepare(body.request()))
        make_job: Callable[[Model], Job] = work.job
        if not service.is_on_a_mesh:  # Compiling a grammar then holds up no step. Ranks have to make it in step.
            job = await self._on(service.readers, lambda: work.job(served.model))
            make_job = lambda _: job  # noqa: E731
        response = body.response(served, work)
        async with service.background.running(make_job, work.per_prompt * len(work.prompts)) as pieces:
            counted = self._counted(pieces, work.model_name)
            if body.stream:
                await self._stream(response, counted)
                return None
            collected = [piece async for piece in counted]
        return await self._on(None, lambda: _encoded(response.from_pieces(collected)))

    async def _counted(
        self, pieces: AsyncIterator[tuple[int, Piece]], model_name: str
    ) -> AsyncIterator[tuple[int, Piece]]:
        metrics, is_first = self._service.metrics, True
        async for index, piece in pieces:
            if is_first:
                metrics.first_token_seconds.observe(time.monotonic() - self._arrival)
                is_first = False
            if not piece.reply or piece.reply.tokens:
                metrics.generated_tokens.inc()
            if piece.reply:
                metrics.count_reply(model_name, piece.reply)
            yield index, piece

    async def _stream(self, response: Response, pieces: AsyncIterator[tuple[int, Piece]]) -> None:
        headers = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        self._streamed, events = response, Events(is_streamed=True)
        await self._send_messages(response.start())
        async for index, piece in pieces:
            messages = response.messages(events.of(index, piece))
            if piece.prompt_logprobs:  # It may hold twenty tokens for each of a long prompt's.
                await self._send_bytes(await asyncio.to_thread(self._framed, messages))
            else:
                await self._send_messages(messages)
            await asyncio.sleep(0)  # Sending does not wait while there is room, and other requests need their turns.

    def _framed(self, messages: Iterable[Json | str]) -> bytes:
        frames = []
        for message in messages:
            if isinstance(message, dict) and self._streamed and self._streamed.names_its_events:
                frames.append(f"event: {message['type']}\n")
            frames.append(f"data: {message if isinstance(message, str) else json.dumps(message)}\n\n")
        return "".join(frames).encode()

    async def _send_messages(self, messages: Iterable[Json | str], last: bool = False) -> None:
        await self._send_bytes(self._framed(messages), last)

    async def _send_bytes(self, data: bytes, last: bool = False) -> None:
        if data or last:
            await self._send({"type": "http.response.body", "body": data, "more_body": not last})

    async def _send(self, message: Message) -> None:
        """A client that reads nothing for long counts as gone."""
        seconds = 1 if self._service.out_of_time.is_set() else self._served.policy.send_timeout
        try:
            async with asyncio.timeout(seconds):
                await self._send_to_client(message)
        except TimeoutError as error:
            raise ClientDisconnect from error


def _encoded(response: Json) -> bytes:
    """Encodes a long list item by item, because other threads cannot run during one call of `dumps`."""

    def encode(value: Any) -> str:
        if isinstance(value, list) and value and isinstance(value[0], dict):
            return f"[{','.join(map(dump, value))}]"
        return dump(value)

    dump = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode
    return f"{{{','.join(f'{dump(key)}:{encode(value)}' for key, value in response.items())}}}".encode()
