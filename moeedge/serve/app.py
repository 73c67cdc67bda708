"""The HTTP routes, and how a request is taken from its body to its last token."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from typing import IO, Any

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request as Http
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, ExceptionHandler, Receive, Scope, Send

from moeedge.chat.constraints import grammar_bytes
from moeedge.language_model import Model
from moeedge.serve.body import SMALL_BODY_BYTES, JsonBody, new_spool, receive_body
from moeedge.serve.errors import ApiError, from_bad_request, from_failure
from moeedge.serve.guard import Guard
from moeedge.serve.logprob_memory import BUDGETED_BYTES, UNBUDGETED_BYTES, LogprobMemory
from moeedge.serve.metrics import Metrics
from moeedge.serve.origins import with_cors
from moeedge.serve.places import Places
from moeedge.serve.reply import Reply
from moeedge.serve.requests import parse_request
from moeedge.serve.routes import POST_ROUTES, reply_class
from moeedge.serve.tokens import tokenizer_info
from moeedge.serve.worker import Ticket, Worker

# One wide character makes Python keep a 4 MiB text in 16 MiB, and rendering it takes two more copies.
_REQUESTS_BYTES = 56 << 20
# A long prompt can take minutes, and clients and proxies give up on a stream that stays silent.
_KEEP_ALIVE_SECONDS = 10.0
_EVENT_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


def serving_bytes(vocab: int) -> int:
    """Returns what a memory budget sets aside for the server."""
    return _REQUESTS_BYTES + BUDGETED_BYTES + grammar_bytes(vocab)


class Service:
    def __init__(
        self,
        model: Model,
        name: str,
        queue: int,
        api_key: str | None,
        origins: Collection[str] = (),
        *,
        budgeted: bool = False,
    ) -> None:
        """`budgeted` means that the model has a memory budget, in which `serving_bytes` is set aside."""
        assert model.scheduler.sequences
        self._logprob_memory = LogprobMemory(BUDGETED_BYTES if budgeted else UNBUDGETED_BYTES)
        self.worker = Worker(model.scheduler, self._logprob_memory)
        self._model = model
        self._name = name
        self._started = int(time.time())
        self._places = Places(model.scheduler.sequences + queue)
        # Large bodies are parsed one at a time, to bound the memory. Small ones do not wait behind them.
        self._small_bodies = ThreadPoolExecutor(4, "moeedge-parser")
        self._large_bodies = ThreadPoolExecutor(1, "moeedge-parser")
        self._metrics = Metrics(model, self.worker, self._places)
        self._routes = [
            *(
                Route(path, partial(self._post, route), methods=["POST"])
                for path, route in POST_ROUTES.items()
            ),
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._models),
            Route("/tokenizer_info", self._tokenizer_info),
            Route("/health", self._health),
            Route("/metrics", self._scrape),
        ]
        handlers: dict[Any, ExceptionHandler] = {ApiError: _refuse, HTTPException: self._list_routes}
        app = Starlette(routes=self._routes, exception_handlers=handlers)
        self.app = with_cors(Guard(app, api_key, origins), origins)

    async def _list_routes(self, http: Http, error: Exception) -> Response:
        """Answers an unknown path or a wrong method."""
        assert isinstance(error, HTTPException)
        known = [f"{'POST' if x.path in POST_ROUTES else 'GET'} {x.path_format}" for x in self._routes]
        message = f"There is no route {http.method} {http.url.path:.200}. The routes are: {', '.join(known)}."
        response = await _refuse(http, ApiError(message, error.status_code, code="unknown_route"))
        response.headers.update(error.headers or {})
        return response

    async def _tokenizer_info(self, http: Http) -> Response:
        return JSONResponse(tokenizer_info(self._model))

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

    async def _post(self, route: type[Reply], http: Http) -> ASGIApp:
        with new_spool() as body:
            await receive_body(http, body)
            arrived = time.monotonic()
            with ExitStack() as places:
                places.enter_context(self._places.holding(1))
                parser = self._small_bodies if body.tell() <= SMALL_BODY_BYTES else self._large_bodies
                started = await asyncio.wrap_future(parser.submit(self._start, body, route, places))
                if not isinstance(started, Reply):
                    return started
                return partial(self._answer, started, places.pop_all(), arrived)

    def _start(self, body: IO[bytes], route: type[Reply], places: ExitStack) -> Reply | ASGIApp:
        """A refusal is returned and not raised, as its traceback would keep the parsed body alive."""
        try:
            body.seek(0)
            request = parse_request(body.read(), route, self._model.context_length)
            self._check_name(getattr(request, "model", None))
            self._places.check_choices(choices := route.count_choices(request))
            places.enter_context(self._places.holding(choices - 1))
            reply = route(self._model, self._name, request)
            return reply if reply.generations else JsonBody(reply.whole())
        except BaseException as error:  # A panic in a Rust library is not an Exception.
            return route.refusal(from_bad_request(error))

    async def _answer(
        self,
        reply: Reply,
        places: ExitStack,
        arrived: float,
        scope: Scope,
        receive: Receive,
        send: Send,
    ) -> None:
        """The places in the queue are free once the model has finished, however slowly the client reads."""
        ticket = Ticket(reply.generations, stream=reply.stream, on_end=places.close)
        watcher = asyncio.create_task(_close_on_disconnect(receive, ticket))
        timer = asyncio.create_task(self._time_first_token(ticket, arrived))
        try:
            with self._logprob_memory.counting(reply.generations):
                self.worker.add(ticket)
                # A stream's headers wait a little, so that an early failure can have its own status.
                await _has_news(ticket, _KEEP_ALIVE_SECONDS if reply.stream else None)
                if reply.stream and not ticket.error:
                    await _stream(reply, ticket, send)
                else:
                    await (await _whole(reply, ticket))(scope, receive, send)
        finally:
            watcher.cancel()
            timer.cancel()
            ticket.close()
            places.close()

    async def _time_first_token(self, ticket: Ticket, arrived: float) -> None:
        await ticket.news.wait()
        if not any(each.stop_reason == "closed" for each in ticket.generations):
            self._metrics.first_token.observe(time.monotonic() - arrived)


async def _has_news(ticket: Ticket, seconds: float | None) -> bool:
    with suppress(asyncio.TimeoutError):
        await asyncio.wait_for(ticket.news.wait(), seconds)
    return ticket.news.is_set()


async def _close_on_disconnect(receive: Receive, ticket: Ticket) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    ticket.close()
    ticket.news.set()


async def _whole(reply: Reply, ticket: Ticket) -> ASGIApp:
    while not ticket.done:
        ticket.news.clear()
        await ticket.news.wait()
    if error := ticket.error:
        return reply.refusal(from_failure(error))
    return JsonBody(reply.whole())


async def _stream(reply: Reply, ticket: Ticket, send: Send) -> None:
    await send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
    last = False
    while not last:
        if not await _has_news(ticket, _KEEP_ALIVE_SECONDS):
            await send({"type": "http.response.body", "body": b": keep-alive\n\n", "more_body": True})
            continue
        ticket.news.clear()
        last = ticket.done  # Before taking the tokens, or one could come between the two.
        if last and (error := ticket.error):
            body = reply.events(last=False) + reply.error_event(from_failure(error))
        else:
            body = reply.events(last)
        await send({"type": "http.response.body", "body": body, "more_body": not last})


async def _refuse(http: Http, error: Exception) -> Response:
    assert isinstance(error, ApiError)
    return reply_class(http.url.path).refusal(error)
