"""A request's body, read and parsed within the limits."""

import json
import math
from typing import Any

from starlette.requests import ClientDisconnect, Request

from .errors import ApiError
from .settings import MAX_BODY_BYTES, MAX_NESTING


async def read(request: Request) -> bytearray:
    _check_size(int(request.headers.get("content-length", 0)))
    if request.headers.get("content-encoding", "identity") != "identity":
        raise ApiError("The body is compressed: send it without a Content-Encoding.", 415)
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            _check_size(len(body))
    except ClientDisconnect:
        raise ApiError("The body was cut off.") from None
    return body


def parse(body: bytearray) -> dict[str, Any]:
    too_deep = ApiError(f"The body is nested more than {MAX_NESTING} levels deep.")
    try:
        document = json.loads(body, parse_float=_finite, parse_constant=_finite)
    except ValueError as error:
        raise ApiError(f"The body is not JSON: {error}") from None
    except RecursionError:
        raise too_deep from None
    if not isinstance(document, dict):
        raise ApiError("The body must be a JSON object.")
    level: list[Any] = [document]
    for _ in range(MAX_NESTING):
        members = (item.values() if type(item) is dict else item for item in level)
        level = [item for items in members for item in items if type(item) in (dict, list)]
    if level:
        raise too_deep
    return document


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise ApiError(f"The body is larger than the limit of {MAX_BODY_BYTES >> 20} MiB.", 413)


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text[:20]} is not a finite number")
    return number
