"""The ranks of one run, on torch.distributed, and what they agree on."""

from __future__ import annotations

import os
import socket
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import numpy as np
import psutil
from numpy.typing import NDArray

from moeedge.backends.experts.mailbox import MOST_TOKENS, parts_shape
from moeedge.errors import MoeEdgeError, import_extra
from moeedge.model.spec import Spec
from moeedge.store.cache import digest
from moeedge.store.manifest import Manifest
from moeedge.version import VERSION

# A request is a layer, a count of tokens, their choices and then their rows. These two stand for no layer.
HEARTBEAT, STOP = -1, -2
HEADER_WORDS = 2
SILENCE_SECONDS = 8  # A rank that says nothing for this long is lost.
_SILENCE = timedelta(seconds=SILENCE_SECONDS)
_LONGEST_START = timedelta(hours=12)  # A rank may have to download and quantise the model first.


def request_buffer(spec: Spec) -> NDArray[np.int32]:
    return np.zeros(HEADER_WORDS + parts_shape(spec)[0] + MOST_TOKENS * spec.hidden, np.int32)


def owners(manifest: Manifest, ranks: int) -> list[NDArray[np.int64]]:
    """Returns the rank of each layer's experts. Each gets as many as any other.

    Rank 0 takes the most used, so that its own work hides the round trip. The others take turns at the rest.
    """
    layers = []
    for shares in manifest.expert_shares():
        place = np.argsort(np.argsort(-np.array(shares), kind="stable"))
        own = -(-len(shares) // ranks)
        layers.append(np.where(place < own, 0, 1 + (place - own) % (ranks - 1)))
    return layers


class RankGroup:
    def __init__(self) -> None:
        self._torch = torch = import_extra("torch", "convert", "Running on several ranks")
        self.rank, self.count = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        self.on_this_host = int(os.environ["LOCAL_WORLD_SIZE"])
        # On one host, no other may connect. Between hosts, gloo's own choice is often the loopback address.
        peer = "127.0.0.1" if self.on_this_host == self.count else os.environ["MASTER_ADDR"]
        if "GLOO_SOCKET_IFNAME" not in os.environ:
            os.environ["GLOO_SOCKET_IFNAME"] = _interface_to(peer)
        try:
            torch.distributed.init_process_group("gloo", timeout=_LONGEST_START)
        except RuntimeError as error:
            raise MoeEdgeError(
                f"The ranks could not connect: {error}\nGive torchrun's --master-addr as an IP address that "
                "every host can reach, and check their firewalls."
            ) from None
        self._group = torch.distributed.group.WORLD

    def close(self) -> None:
        """If gloo's threads still run as Python exits, the process aborts."""
        del self._group
        self._torch.distributed.destroy_process_group()

    def meet(self, manifest: Manifest) -> None:
        """Waits for every rank, and checks that they would all compute the same."""
        identity = digest([VERSION, manifest.spec, manifest.weights, manifest.expert_shares()])
        own = self._torch.tensor(list(identity.encode()))
        everyone = [own.clone() for _ in range(self.count)]
        try:
            self._torch.distributed.all_gather(everyone, own)
        except RuntimeError:
            raise MoeEdgeError("Another rank ended while it was starting. Its output says why.") from None
        if other := [rank for rank, each in enumerate(everyone) if not each.equal(everyone[0])]:
            raise MoeEdgeError(
                f"Rank {other[0]} has another model or another version of moeedge than rank 0. "
                "Copy one bundle to every host, and install one version."
            )

    def send(self, array: NDArray[Any], rank: int) -> Callable[[], None]:
        """Starts to send. Returns a function that waits for the end."""
        return self._start(self._group.send, array, rank)

    def receive(self, array: NDArray[Any], rank: int) -> Callable[[], None]:
        """The message may be shorter than the array. Starting early saves the sender a round trip."""
        return self._start(self._group.recv, array, rank)

    def _start(self, operation: Any, array: NDArray[Any], rank: int) -> Callable[[], None]:
        try:
            work = operation([self._torch.from_numpy(array)], rank, 0)
        except RuntimeError:
            raise _lost(rank) from None

        def wait() -> None:
            try:
                work.wait(_SILENCE)
            except RuntimeError:
                raise _lost(rank) from None

        return wait


def _lost(rank: int) -> MoeEdgeError:
    return MoeEdgeError(
        f"Rank {rank} is lost: it has ended, or has been silent for {SILENCE_SECONDS} seconds. "
        "Check its output and the network, and start all the ranks again."
    )


def _interface_to(host: str) -> str:
    family, kind, _, _, address = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(address)  # This only looks up the route, and sends nothing.
        own = probe.getsockname()[0]
    interfaces = psutil.net_if_addrs().items()
    return next(name for name, each in interfaces if own in (x.address.partition("%")[0] for x in each))
