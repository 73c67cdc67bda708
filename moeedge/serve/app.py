"""The routes, and one request's way from its body to its last token."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.requests import Request as Http
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from moeedge.errors import MoeEdgeError, TooLong
from moeedge.runtime.model import Model
from moeedge.serve.chat import ChatReply
from moeedge.serve.completion import CompletionReply
from moeedge.serve.errors import ApiError
from moeedge.serve.guard import Guard
from moeedge.serve.metrics import Metrics
from moeedge.serve.reply import Json, Reply
from moeedge.serve.requests import ChatRequest, CompletionRequest, Request, parse_request
from moeedge.serve.worker import Ticket, Worker

MAX_BODY_BYTES = 4 << 20
_BODY_SECONDS = 30
_EVENT_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]

Replier = Callable[[Model, str, Any], Reply]


class Service:
    def __init__(self, model: Model, name: str, queue: int, api_key: str | None) -> None:
        assert model.batcher
        self._model, self._name, self._started = model, name, int(time.time())
        self._requests, self._most_requests = 0, model.batcher.sequences + queue
        self.worker = Worker(model.batcher)
        self._metrics = Metrics(model, self.worker, lambda: self._requests)
        routes = [
            Route("/v1/chat/completions", partial(self._post, ChatRequest, ChatReply), methods=["POST"]),
            Route(
                "/v1/completions", partial(self._post, CompletionRequest, CompletionReply), methods=["POST"]
            ),
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._models),
            Route("/health", self._health),
            Route("/metrics", self._scrape),
        ]
        self.app = Guard(
            Starlette(routes=routes, exception_handlers={ApiError: _refuse, HTTPException: _refuse}), api_key
        )

    async def _health(self, http: Http) -> Response:
        return JSONResponse({"status": "ok"})

    def _scrape(self, http: Http) -> Response:
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def _models(self, http: Http) -> Response:
        self._check_name(name := http.path_params.get("name"))
        model = {"id": self._name, "object": "model", "created": self._started, "owned_by": "moeedge"}
        model["max_model_len"] = self._model.context_length
        return JSONResponse(model if name else {"object": "list", "data": [model]})

    def _check_name(self, name: str | None) -> None:
        if name and name.lower() != self._name.lower():
            message = f"This server has only the model '{self._name}'. Ask for that, or start it with --name."
            raise ApiError(message, 404, param="model", code="model_not_found")

    async def _post(self, kind: type[Request], replier: Replier, http: Http) -> ASGIApp:
        request = parse_request(await _read_body(http), kind)
        self._check_name(request.model)
        return partial(self._answer, request, replier)

    async def _answer(
        self, request: Request, replier: Replier, scope: Scope, receive: Receive, send: Send
    ) -> None:
        if self._requests >= self._most_requests:
            message = f"The queue is full, with {self._requests} requests. Try again, or raise --queue."
            raise ApiError(message, 429, code="queue_full")
        self._requests, arrived = self._requests + 1, time.monotonic()
        try:
            reply = await run_in_threadpool(self._start, request, replier)
            ticket = Ticket(reply.generation, stream=request.stream)
            watcher = asyncio.create_task(_close_on_disconnect(receive, ticket))
            try:
                self.worker.add(ticket)
                await ticket.news.wait()
                if ticket.generation.stop_reason != "closed":
                    self._metrics.first_token.observe(time.monotonic() - arrived)
                if request.stream and not ticket.generation.error:
                    await _stream(
                        reply,
                        ticket,
                        bool(request.stream_options and request.stream_options.include_usage),
                        send,
                    )
                else:
                    await (await _whole(reply, ticket))(scope, receive, send)
            finally:
                watcher.cancel()
                reply.generation.close()
        finally:
            self._requests -= 1

    def _start(self, request: Request, replier: Replier) -> Reply:
        try:
            return replier(self._model, self._name, request)
        except MoeEdgeError as error:
            raise ApiError(
                str(error), code="context_length_exceeded" if isinstance(error, TooLong) else None
            ) from None
        except RecursionError:
            raise ApiError("The request is nested too deeply. Flatten it.") from None


async def _read_body(http: Http) -> bytes:
    too_large = ApiError(
        f"The body is over the limit of {MAX_BODY_BYTES >> 20} MiB.", 413, code="body_too_large"
    )
    if int(http.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large

    async def read() -> bytes:
        body = bytearray()
        async for chunk in http.stream():
            body += chunk
            if len(body) > MAX_BODY_BYTES:
                raise too_large
        return bytes(body)

    try:
        return await asyncio.wait_for(read(), _BODY_SECONDS)
    except (asyncio.TimeoutError, ClientDisconnect):
        raise ApiError(f"The body did not arrive whole within {_BODY_SECONDS} seconds.", 408) from None


async def _close_on_disconnect(receive: Receive, ticket: Ticket) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    ticket.generation.close()
    ticket.news.set()


async def _whole(reply: Reply, ticket: Ticket) -> Response:
    while not ticket.generation.stop_reason:
        ticket.news.clear()
        await ticket.news.wait()
    if error := ticket.generation.error:
        raise ApiError(str(error), 500)
    body = reply.usage() | reply.part(ticket.generation.take(), last=True)
    return Response(msgspec.json.encode(body), media_type="application/json")


async def _stream(reply: Reply, ticket: Ticket, with_usage: bool, send: Send) -> None:
    await send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
    generation, last = ticket.generation, False
    while not last:
        await ticket.news.wait()
        ticket.news.clear()
        last = generation.stop_reason is not None  # Before taking, or a token could come between the two.
        parts: list[Json] = [reply.part(generation.take(), last=last and not generation.error)]
        if last:
            parts += (
                [ApiError(str(generation.error), 500).body]
                if generation.error
                else [reply.usage()] * with_usage
            )
        events = [*map(msgspec.json.encode, parts), *[b"[DONE]"] * last]
        body = b"".join(b"data: %b\n\n" % event for event in events)
        await send({"type": "http.response.body", "body": body, "more_body": not last})


async def _refuse(http: Http, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(f"{error.detail}. The API's base URL ends in /v1.", error.status_code)
    assert isinstance(error, ApiError)
    return error.response()
