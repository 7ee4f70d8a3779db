"""Who may talk to the app. Every request passes here first, whatever its path."""

import hashlib
import ipaddress
import secrets

from starlette.datastructures import MutableHeaders
from starlette.requests import HTTPConnection
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from starlette.websockets import WebSocketClose

_HEADERS = {
    # Nothing is loaded from anywhere else, and no text can become a script.
    "content-security-policy": (
        "default-src 'self'; img-src 'self' data:; style-src-attr 'unsafe-inline'; "
        "base-uri 'none'; form-action 'self'; frame-ancestors 'none'"
    ),
    "cross-origin-resource-policy": "same-origin",
    "referrer-policy": "same-origin",
    "x-content-type-options": "nosniff",
}


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class Guard:
    """Without a token, only this machine's names are answered, which stops DNS rebinding.

    With one, any name is: the token is traded for a cookie, which other sites' names never get.
    """

    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self._app, self._token = app, token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(_HEADERS)
                headers.setdefault("cache-control", "no-store")
            await send(message)

        if scope["type"] == "websocket":  # The app has none.
            await WebSocketClose()(scope, receive, send)
        else:
            answer = self._intercept(HTTPConnection(scope)) or self._app
            await answer(scope, receive, send_with_headers)

    def _intercept(self, request: HTTPConnection) -> Response | None:
        host, origin = request.headers.get("host", ""), request.headers.get("origin")
        name, colon, port = host.rpartition(":")
        if not self._token and not is_loopback(name if colon and port.isdigit() else host):
            return PlainTextResponse("This app answers only as localhost or 127.0.0.1.", 403)
        if origin is not None and origin not in (f"http://{host}", f"https://{host}"):
            return PlainTextResponse("Requests from other sites are refused.", 403)
        return _ask_for_token(request, self._token) if self._token else None


def _ask_for_token(request: HTTPConnection, token: str) -> Response | None:
    def matches(given: str) -> bool:
        return secrets.compare_digest(given.encode(), token.encode())

    # Browsers share cookies between ports, and one machine may serve several studies.
    cookie = f"histo-{hashlib.sha256(request.headers.get('host', '').encode()).hexdigest()[:8]}"
    if matches(request.query_params.get("token", "")):
        path = "/" + request.url.path.lstrip("/\\")
        response = RedirectResponse(path, 303)
        response.set_cookie(cookie, token, httponly=True, samesite="lax")
        return response
    if matches(request.cookies.get(cookie, "")):
        return None
    return PlainTextResponse("Open the link with the token that `histo serve` printed.", 401)
