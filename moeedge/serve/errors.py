"""Why a request is refused or fails. Each route's reply gives these its own form."""

from __future__ import annotations

import logging
import traceback

from moeedge.chat.constraints import OutOfGrammarMemory
from moeedge.chat.schema import BadSchema
from moeedge.errors import BadArgument, MoeEdgeError, TooLong

logger = logging.getLogger(__name__)


class ApiError(Exception):
    def __init__(
        self, message: str, status: int = 400, *, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.message = message
        self.status = status
        self.param = param
        self.code = code


def unsupported(field: str, remedy: str = "Leave it out.") -> ApiError:
    return ApiError(f"moeedge cannot honour '{field}'. {remedy}", param=field, code="unsupported_parameter")


def from_bad_request(error: BaseException) -> ApiError:
    """Converts the exception that stopped a request from starting."""
    if isinstance(error, RecursionError):
        return ApiError("The request is nested too deeply. Flatten it.")
    if isinstance(error, BadSchema | OutOfGrammarMemory) or not isinstance(error, MoeEdgeError):
        return from_failure(error)
    code = "context_length_exceeded" if isinstance(error, TooLong) else None
    return ApiError(str(error), param=error.name if isinstance(error, BadArgument) else None, code=code)


def from_failure(error: BaseException) -> ApiError:
    """Converts the exception that ended a request. It is logged if the server is at fault."""
    if isinstance(error, ApiError):
        return error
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
