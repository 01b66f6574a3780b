"""Who may use the server: no web page, and with keys only those who hold one."""

import hmac
import ipaddress
import re
import socket
from collections.abc import Callable
from functools import partial

from starlette.datastructures import Headers
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from .errors import ApiError
from .responding import error_response
from .settings import Settings

_PUBLIC_PATHS = ("/health", "/v1/health")
_LOCAL_PAGES = r"https?://(localhost|127\.0\.0\.1|\[::1\])(:\d+)?"


def middleware(settings: Settings, loopback: bool) -> list[Middleware]:
    """Outermost first. A browser's preflight has no key, so CORS comes before the key's check."""
    hosts = {"localhost", *map(_host_name, settings.allowed_hosts)}
    if not loopback:
        machine = socket.gethostname().lower()
        hosts |= {machine, f"{machine}.local"}
    origins = "|".join(map(_origin_pattern, settings.cors_origins)) or "(?!)"
    layers = [
        Middleware(_Guard, partial(_check_host, hosts, loopback)),
        Middleware(_Guard, partial(_check_origin, re.compile(origins))),
    ]
    if settings.cors_origins:
        layers.append(
            Middleware(
                CORSMiddleware,
                allow_origin_regex=origins,
                allow_methods=["GET", "POST"],
                allow_headers=["*"],
                allow_private_network=True,
            )
        )
    if settings.api_keys:
        layers.append(
            Middleware(_Guard, partial(_check_key, [*map(str.encode, settings.api_keys)]))
        )
    return layers


class _Guard:
    def __init__(self, app: ASGIApp, check: Callable[[str, Headers], None]) -> None:
        self._app = app
        self._check = check

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        try:
            self._check(scope["path"], Headers(scope=scope))
        except ApiError as error:
            app = error_response(scope, error)
        await app(scope, receive, send)


def _check_host(hosts: set[str], loopback: bool, _path: str, headers: Headers) -> None:
    """A page can reach us as its own origin by pointing its name here, but not by an address."""
    name = _host_name(headers.get("host", "localhost"))
    try:
        address = ipaddress.ip_address(name)
        ours = address.is_loopback or not loopback
    except ValueError:
        ours = False
    if not (ours or name in hosts or "*" in hosts):
        raise ApiError(
            f"The host name {name} is not allowed. If it is yours, start the server with "
            f"--allowed-hosts {name}",
            403,
        )


def _check_origin(allowed: re.Pattern[str], _path: str, headers: Headers) -> None:
    origin = headers.get("origin")
    if origin is not None and not allowed.fullmatch(origin):
        raise ApiError(
            f"Pages from {origin} may not use this server. If that one should, start the server "
            f"with --cors-origins {origin}",
            403,
        )


def _check_key(keys: list[bytes], path: str, headers: Headers) -> None:
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    offers = (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
    offered = [offer.strip().encode("latin-1") for offer in offers]
    known = any(hmac.compare_digest(offer, key) for offer in offered for key in keys)
    if not known and path not in _PUBLIC_PATHS:
        raise ApiError(
            "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY' or "
            "'x-api-key: KEY'.",
            401,
        )


def _host_name(host: str) -> str:
    """Without its port, or an IPv6 address's brackets."""
    return re.sub(r":\d*$", "", host).strip("[]").removesuffix(".").lower()


def _origin_pattern(origin: str) -> str:
    return {"*": ".*", "localhost": _LOCAL_PAGES}.get(origin, re.escape(origin.rstrip("/").lower()))
