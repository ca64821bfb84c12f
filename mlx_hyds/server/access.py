"""Who may use the server.

Any web page that the user opens can send requests to this machine. The browser then names the
page in `Origin`, unless the page's own domain was pointed here (DNS rebinding), which shows in
`Host`. A page cannot know the API key, so with a key any host name will do.
"""

import hmac
import ipaddress
import re
from collections.abc import Collection
from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from mlx_hyds.errors import InputError
from mlx_hyds.server.errors import error_response

LOCAL_NAMES = ("localhost", "host.docker.internal", "host.containers.internal")


@dataclass(frozen=True)
class Access:
    host: str = "127.0.0.1"  # as the user named the address to listen on
    api_key: str | None = None
    allowed_origins: Collection[str] = ()  # "*" for all

    def __post_init__(self) -> None:
        if self.api_key is not None and not re.fullmatch("[!-~]+", self.api_key):
            raise InputError("--api-key must be ASCII letters, digits or signs, and not empty")

    def check(self, path: str, headers: Headers) -> None:
        origin = headers.get("origin")
        if origin is not None and not {origin, "*"} & set(self.allowed_origins):
            raise HTTPException(403, f"the origin {origin} is not in --allowed-origins")
        if self.api_key is None:
            host = headers.get("host", "localhost")
            if not self._is_own(host):
                raise HTTPException(403, f"to be reached as {host}, the server needs --api-key")
        elif path != "/health" and not _has_key(headers, self.api_key):
            challenge = {"WWW-Authenticate": "Bearer"}
            raise HTTPException(401, "the API key is missing or wrong", challenge)

    def _is_own(self, host: str) -> bool:
        """Whether no stranger's DNS can stand behind this `Host`. None does behind an address."""
        try:
            name = (urlsplit(f"//{host}").hostname or "").removesuffix(".")
            if name not in (*LOCAL_NAMES, self.host.lower()) and not name.endswith(".localhost"):
                ipaddress.ip_address(name)
        except ValueError:
            return False
        return True


def _has_key(headers: Headers, key: str) -> bool:
    """OpenAI's clients send a bearer token, and Anthropic's send that or `x-api-key`."""
    bearer = headers.get("authorization", "").partition(" ")[2].strip()
    offered = (bearer, headers.get("x-api-key", ""))
    return any(hmac.compare_digest(one.encode("latin-1"), key.encode()) for one in offered)


@dataclass
class AccessMiddleware:
    """Refuses a request before its body is read."""

    app: ASGIApp
    access: Access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self.app
        try:
            self.access.check(scope["path"], Headers(scope=scope))
        except HTTPException as error:
            app = error_response(scope["path"], error)
        await app(scope, receive, send)
