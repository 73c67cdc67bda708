"""The HTTP routes, and how a request is taken from its body to its last token."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import IO, Any

import msgspec
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request as Http
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from moeedge.errors import MoeEdgeError, TooLong
from moeedge.runtime.grammar import OutOfGrammarMemory, grammar_bytes
from moeedge.runtime.model import Model
from moeedge.runtime.schema import BadSchema
from moeedge.serve.body import SMALL_BODY_BYTES, new_spool, receive_body
from moeedge.serve.chat import ChatReply
from moeedge.serve.completion import CompletionReply
from moeedge.serve.errors import ApiError, from_failure
from moeedge.serve.guard import Guard
from moeedge.serve.metrics import Metrics
from moeedge.serve.reply import Json, Reply
from moeedge.serve.requests import ApiRequest, ChatRequest, CompletionRequest, parse_request
from moeedge.serve.worker import Ticket, Worker

# One wide character makes Python keep a 4 MiB text in 16 MiB, and rendering it takes two more copies.
_REQUESTS_BYTES = 56 << 20
_EVENT_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]

Replier = Callable[[Model, str, Any], Reply]


def serving_bytes(vocab: int) -> int:
    """Returns what a memory budget sets aside for the server."""
    return _REQUESTS_BYTES + grammar_bytes(vocab)


class Service:
    def __init__(self, model: Model, name: str, queue: int, api_key: str | None) -> None:
        assert model.scheduler.sequences
        self.worker = Worker(model.scheduler)
        self._model = model
        self._name = name
        self._started = int(time.time())
        self._requests = 0
        self._most_requests = model.scheduler.sequences + queue
        # Large bodies are parsed one at a time, to bound the memory. Small ones do not wait behind them.
        self._small_bodies = ThreadPoolExecutor(4, "moeedge-parser")
        self._large_bodies = ThreadPoolExecutor(1, "moeedge-parser")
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
        if self._model.scheduler.failure is None:
            return JSONResponse({"status": "ok"})
        # This route needs no key, so the reason is only in the log.
        return JSONResponse({"status": "error", "message": "The model's last step failed. See the log."}, 503)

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

    async def _post(self, kind: type[ApiRequest], replier: Replier, http: Http) -> ASGIApp:
        with new_spool() as body:
            await receive_body(http, body)
            if self._requests >= self._most_requests:
                message = f"The queue is full, with {self._requests} requests. Try again, or raise --queue."
                raise ApiError(message, 429, code="queue_full")
            arrived = time.monotonic()
            place = ExitStack()
            self._requests += 1
            place.callback(self._leave_queue)
            with place:
                parser = self._small_bodies if body.tell() <= SMALL_BODY_BYTES else self._large_bodies
                started = await asyncio.wrap_future(parser.submit(self._start, body, kind, replier))
                if isinstance(started, Response):
                    return started
                return partial(self._answer, *started, place.pop_all(), arrived)

    def _leave_queue(self) -> None:
        self._requests -= 1

    def _start(
        self, body: IO[bytes], kind: type[ApiRequest], replier: Replier
    ) -> tuple[Reply, bool] | Response:
        """Returns the reply, and whether its stream ends with the usage.

        A refusal is returned and not raised, as its traceback would keep the parsed body alive.
        """
        try:
            body.seek(0)
            request = parse_request(body.read(), kind, self._model.context_length)
            self._check_name(request.model)
            with_usage = bool(request.stream_options and request.stream_options.include_usage)
            return replier(self._model, self._name, request), with_usage
        except ApiError as error:
            return error.response()
        except (BadSchema, OutOfGrammarMemory) as error:
            return from_failure(error).response()
        except MoeEdgeError as error:
            code = "context_length_exceeded" if isinstance(error, TooLong) else None
            return ApiError(str(error), code=code).response()
        except RecursionError:
            return ApiError("The request is nested too deeply. Flatten it.").response()
        except BaseException as error:  # A panic in a Rust library is not an Exception.
            return from_failure(error).response()

    async def _answer(
        self,
        reply: Reply,
        with_usage: bool,
        place: ExitStack,
        arrived: float,
        scope: Scope,
        receive: Receive,
        send: Send,
    ) -> None:
        """The place in the queue is free once the model has finished, however slowly the client reads."""
        ticket = Ticket(reply.generation, stream=reply.stream, on_end=place.close)
        watcher = asyncio.create_task(_close_on_disconnect(receive, ticket))
        try:
            self.worker.add(ticket)
            await ticket.news.wait()
            if ticket.generation.stop_reason != "closed":
                self._metrics.first_token.observe(time.monotonic() - arrived)
            if reply.stream and not ticket.generation.error:
                await _stream(reply, ticket, with_usage, send)
            else:
                await (await _whole(reply, ticket))(scope, receive, send)
        finally:
            watcher.cancel()
            reply.generation.close()
            place.close()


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
        raise from_failure(error)
    body = reply.usage() | reply.part(ticket.generation.take(), last=True)
    return Response(msgspec.json.encode(body), media_type="application/json")


async def _stream(reply: Reply, ticket: Ticket, with_usage: bool, send: Send) -> None:
    await send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
    generation = ticket.generation
    last = False
    while not last:
        await ticket.news.wait()
        ticket.news.clear()
        last = generation.stop_reason is not None  # Before taking, or a token could come between the two.
        parts: list[Json] = [reply.part(generation.take(), last=last and not generation.error)]
        if last:
            parts += (
                [from_failure(generation.error).body] if generation.error else [reply.usage()] * with_usage
            )
        events = [*map(msgspec.json.encode, parts), *[b"[DONE]"] * last]
        body = b"".join(b"data: %b\n\n" % event for event in events)
        await send({"type": "http.response.body", "body": body, "more_body": not last})


async def _refuse(http: Http, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(f"{error.detail}. The API's base URL ends in /v1.", error.status_code)
    assert isinstance(error, ApiError)
    return error.response()
