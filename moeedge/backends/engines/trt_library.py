"""TensorRT or TensorRT-RTX, whose Python interfaces are nearly the same."""

from __future__ import annotations

import platform
from typing import Any

from moeedge.device.target import Library
from moeedge.errors import MoeEdgeError, import_extra
from moeedge.model.fields import Frozen

OLDEST = (10, 3)


class Stamp(Frozen, frozen=True):
    """All that an engine depends on besides its graph."""

    library: Library
    version: str
    system: str
    gpu: str | None  # TensorRT tunes for one GPU. TensorRT-RTX leaves that until it runs.
    sm: tuple[int, ...]

    def serves(self, wanted: Stamp) -> bool:
        same = all(getattr(self, x) == getattr(wanted, x) for x in ("library", "version", "system", "gpu"))
        return same and set(wanted.sm) <= set(self.sm)

    def __str__(self) -> str:
        return f"{self.library} {self.version} on {self.system}, SM {'/'.join(map(str, self.sm))}"


class TensorRt:
    def __init__(self, library: Library, sm: tuple[int, ...], gpu: str | None) -> None:
        self.is_rtx = library == "tensorrt-rtx"
        self.api = api = import_extra(library.replace("-", "_"), library, "The tensorrt back end")
        if not self.is_rtx and tuple(map(int, api.__version__.split(".")[:2])) < OLDEST:
            raise MoeEdgeError(f"TensorRT {api.__version__} is too old. Install 10.3 or later (JetPack 6.1).")
        system = f"{platform.system()} {platform.machine()}"
        self.stamp = Stamp(library, api.__version__, system, None if self.is_rtx else gpu, sm)
        if library not in _loggers:  # The library keeps the first logger for the life of the process.
            _loggers[library] = _make_logger(api)
        self.logger = _loggers[library]

    def failure(self, what: str, remedy: str, *more: str) -> MoeEdgeError:
        """Makes an error that includes whatever TensorRT has logged since the last one."""
        reason = " ".join(dict.fromkeys([*more, *self.logger.errors])) or "it gave no reason."
        self.logger.errors = []
        return MoeEdgeError(f"TensorRT could not {what}: {reason}\n{remedy}")


_loggers: dict[Library, Any] = {}


def _make_logger(api: Any) -> Any:
    class Logger(api.ILogger):  # type: ignore[misc]
        def __init__(self) -> None:
            api.ILogger.__init__(self)
            self.errors: list[str] = []

        def log(self, severity: Any, message: str) -> None:
            if severity in (api.ILogger.Severity.ERROR, api.ILogger.Severity.INTERNAL_ERROR):
                self.errors = [*self.errors[-4:], message]

    return Logger()
