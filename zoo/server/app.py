"""The routes."""

import asyncio
import contextlib
import json
import time
from collections.abc import AsyncIterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from zoo.model import Model
from zoo.server.errors import ApiError
from zoo.server.policy import Policy
from zoo.server.requests import ChatBody, TextBody
from zoo.server.responses import ChatResponse, CompletionResponse

_READERS = 4  # Threads that tokenise and decode. Each may hold a request's pixels.
_BODY_SECONDS = 60


class Service:
    def __init__(self, model: Model, name: str, policy: Policy, defaults: Mapping[str, Any]) -> None:
        self.model = model
        self.name = name
        self.policy = policy
        self.defaults = defaults
        self.vocabulary = model._reader.require_vocabulary()
        self.driver = model._driver
        self.readers = ThreadPoolExecutor(_READERS, "zoo-reader")
        self.open_requests = 0  # requests that have been let in and have not ended


class Exchange(Response):
    """One request, from its body to its last byte. It ends as soon as the client leaves."""

    def __init__(self, service: Service, body: type[ChatBody | TextBody], response: type[CompletionResponse]) -> None:
        super().__init__()
        self._service = service
        self._body_type = body
        self._response_type = response
        self._streaming = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, request = self._service, Request(scope, receive)
        service.open_requests += 1
        try:
            if service.open_requests > service.policy.max_queue:
                raise ApiError(
                    429, f"{service.policy.max_queue} requests are open (--max-queue); try again", "queue_full"
                )
            try:
                body = self._body_type.parse(await asyncio.wait_for(service.policy.body(request), _BODY_SECONDS))
            except TimeoutError as error:
                raise ApiError(408, f"the body did not arrive within {_BODY_SECONDS} seconds") from error
            work = asyncio.ensure_future(self._serve(body, scope, receive, send))
            disconnect = asyncio.ensure_future(receive())
            try:
                await asyncio.wait([work, disconnect], return_when=asyncio.FIRST_COMPLETED)
            finally:
                disconnect.cancel()
                work.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await work
        except ClientDisconnect:
            pass
        except Exception as error:
            if self._streaming:
                await self._event(send, ApiError.of(error).body, last=True)
            else:
                await ApiError.of(error).response()(scope, receive, send)
        finally:
            service.open_requests -= 1

    async def _serve(self, body: ChatBody | TextBody, scope: Scope, receive: Receive, send: Send) -> None:
        service, loop = self._service, asyncio.get_running_loop()
        job = await loop.run_in_executor(service.readers, body.job, service.model, service.policy, service.defaults)
        response = self._response_type(service.name, service.vocabulary, body.n or 1)
        async with contextlib.aclosing(service.driver.async_pieces(job)) as pieces:
            if not body.stream:
                replies = {index: piece.reply async for index, piece in pieces if piece.reply}
                return await JSONResponse(response.whole(replies))(scope, receive, send)
            headers = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            self._streaming = True
            async for index, piece in pieces:
                if chunk := response.chunk(index, piece):
                    await self._event(send, chunk)
        if (body.stream_options or {}).get("include_usage"):
            await self._event(send, response.usage_chunk())
        return await self._event(send, None, last=True)

    async def _event(self, send: Send, data: Any, last: bool = False) -> None:
        text = "[DONE]" if data is None else json.dumps(data)
        await send({"type": "http.response.body", "body": f"data: {text}\n\n".encode(), "more_body": not last})


def build(model: Model, name: str, policy: Policy, defaults: Mapping[str, Any]) -> FastAPI:
    service = Service(model, name, policy, defaults)
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "zoo"}

    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        service.driver.start_thread()
        yield
        service.readers.shutdown(wait=False, cancel_futures=True)
        await asyncio.to_thread(service.driver.stop_thread)

    app = FastAPI(lifespan=lifespan, openapi_url=None)

    @app.exception_handler(ApiError)
    async def api_error(_: Request, error: ApiError) -> Response:
        return error.response()

    @app.exception_handler(HTTPException)
    async def no_route(_: Request, error: HTTPException) -> Response:
        return ApiError(error.status_code, str(error.detail)).response()

    @app.get("/health")
    async def health() -> Response:
        if not service.driver.thread_is_alive:
            raise ApiError(500, "the engine has stopped")
        return JSONResponse({"status": "ok", "requests": service.open_requests})

    @app.get("/v1/models")
    async def models(request: Request) -> Response:
        policy.admit(request)
        return JSONResponse({"object": "list", "data": [card]})

    @app.get("/v1/models/{wanted:path}")
    async def one_model(request: Request, wanted: str) -> Response:
        policy.admit(request)
        if wanted != name:
            raise ApiError(404, f"this server has only {name}", "model_not_found")
        return JSONResponse(card)

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        policy.admit(request)
        return Exchange(service, ChatBody, ChatResponse)

    @app.post("/v1/completions")
    async def complete(request: Request) -> Response:
        policy.admit(request)
        return Exchange(service, TextBody, CompletionResponse)

    return app
