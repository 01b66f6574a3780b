"""Why a request failed, before any protocol has given that a shape."""

import logging
import traceback

from ..errors import ContextFullError, DeviceError, Error, ModelFileError

_log = logging.getLogger("qwen3next_ggml.server")


class ApiError(Exception):
    """`param` is the request's field that is at fault."""

    def __init__(self, message: str, status: int = 400, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param


class PromptTooLongError(ApiError):
    """Agents know this error by each API's own wording, and compact their history."""

    def __init__(self, n_tokens: int, n_ctx: int) -> None:
        super().__init__(f"The prompt needs {n_tokens} tokens, and the context has {n_ctx}.")
        self.n_tokens = n_tokens
        self.n_ctx = n_ctx


def unsupported(param: str, reason: str = "") -> ApiError:
    return ApiError(f"{param} is not supported{reason and ': '}{reason}.", param=param)


def as_api_error(error: BaseException, running: bool = False) -> ApiError:
    """`running` says that the request had been accepted."""
    match error:
        case ApiError():
            return error
        case ContextFullError():
            return PromptTooLongError(error.n_tokens, error.n_ctx)
        case ValueError() | TypeError():
            return ApiError(str(error))
        case ModelFileError() if not running:  # it has no template, or no tokenizer
            return ApiError(str(error))
        case Error():
            _log.error("%s", error)
            return ApiError(str(error), 503 if isinstance(error, DeviceError) else 500)
        case RecursionError():
            return ApiError("The request holds JSON text that is nested too deeply.")
    # Without the exception's message, which may quote a prompt.
    frames = "".join(traceback.format_tb(error.__traceback__))
    _log.error("A request failed with %s:\n%s", type(error).__name__, frames)
    return ApiError(f"The server failed with {type(error).__name__}: see its log.", 500)
