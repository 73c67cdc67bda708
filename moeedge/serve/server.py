"""Opens the listening socket, runs uvicorn on it, and shuts down."""

from __future__ import annotations

import socket
from types import FrameType

import uvicorn

from moeedge.errors import MoeEdgeError
from moeedge.serve.app import Service
from moeedge.serve.connection import Connection
from moeedge.serve.guard import is_loopback

_MAX_CONNECTIONS = 1024


def listen(host: str, port: int, api_key: str | None) -> socket.socket:
    if not (api_key or is_loopback(host)):
        raise MoeEdgeError(f"Other machines can reach '{host}', so it needs an API key. Set MOEEDGE_API_KEY.")
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except OSError as error:
        raise MoeEdgeError(
            f"Cannot listen on {host} port {port}: {error.strerror}. Choose another."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def address_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://{f'[{host}]' if ':' in host else host}:{port}"


class Server(uvicorn.Server):
    def __init__(self, service: Service) -> None:
        config = uvicorn.Config(
            service.app,
            http=Connection,
            ws="none",
            lifespan="off",
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            limit_concurrency=_MAX_CONNECTIONS,
            timeout_graceful_shutdown=5,
        )
        super().__init__(config)
        self._worker = service.worker

    def serve_on(self, listener: socket.socket) -> None:
        self._worker.start()
        try:
            self.run([listener])
        finally:
            self._worker.close()
            self._worker.join()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Ends open requests with an error at the next step.

        uvicorn's own handler would raise the signal again, but a signal is the normal way to stop a server.
        """
        self.force_exit = self.should_exit  # A second signal does not wait for open connections.
        self.should_exit = True
        self._worker.close()
