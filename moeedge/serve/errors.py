"""Errors in the format that OpenAI's clients expect."""

from __future__ import annotations

import logging
import traceback
from typing import Any

from starlette.responses import JSONResponse

from moeedge.errors import MoeEdgeError
from moeedge.runtime.grammar import OutOfGrammarMemory
from moeedge.runtime.schema import BadSchema

logger = logging.getLogger(__name__)


class ApiError(Exception):
    def __init__(
        self, message: str, status: int = 400, *, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        if status >= 500:
            kind = "server_error"
        elif status == 429:
            kind = "rate_limit_error"
        else:
            kind = "invalid_request_error"
        self.status = status
        self.body: dict[str, Any] = {
            "error": {"message": message, "type": kind, "param": param, "code": code}
        }

    def response(self) -> JSONResponse:
        return JSONResponse(self.body, self.status, {"Retry-After": "1"} if self.status == 429 else None)


def unsupported(field: str, remedy: str = "Leave it out.") -> ApiError:
    return ApiError(f"moeedge cannot honour '{field}'. {remedy}", param=field, code="unsupported_parameter")


def from_failure(error: BaseException) -> ApiError:
    """Converts the exception that ended a request. It is logged if the server is at fault."""
    if isinstance(error, BadSchema):
        return ApiError(str(error), code="invalid_schema")
    if isinstance(error, OutOfGrammarMemory):
        return ApiError(str(error), 429, code="out_of_memory")
    if isinstance(error, MoeEdgeError):
        logger.error(f"A request failed: {error}")
        return ApiError(str(error), 500)
    # The exception's message is not logged, because it could quote a prompt.
    logger.error(
        f"A request failed:\n{''.join(traceback.format_tb(error.__traceback__))}{type(error).__name__}"
    )
    return ApiError(f"The request failed with {type(error).__name__}. See the server's log.", 500)
