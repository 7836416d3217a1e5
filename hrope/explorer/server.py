"""The explorer's web server. It listens on loopback, and gives data only to its own page, with the access token."""

import os
import secrets
import socket
from collections.abc import Callable
from pathlib import Path
from threading import Lock
from typing import Any

import uvicorn
from pydantic import ValidationError
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware, RequestResponseEndpoint
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from hrope.core.errors import HropeError
from hrope.explorer.views import Explorer, Query

_MOST_BYTES = 1_000_000
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",  # the page's URL has the access token
    "Cache-Control": "no-cache",
}


def _refusal(message: str, status: int = 400) -> Response:
    return JSONResponse({"error": message.encode(errors="replace").decode()}, status)


async def _only_our_page(request: Request, call_next: RequestResponseEndpoint) -> Response:
    """Refuse other hosts, and the pages of other sites. Any port will do, since an SSH tunnel may change it."""
    host = request.headers.get("host", "")
    is_local = host.partition(":")[0] in ("127.0.0.1", "localhost")
    if not is_local or request.headers.get("origin", f"http://{host}") != f"http://{host}":
        return _refusal("The explorer answers only its own page, at 127.0.0.1 or localhost.", 403)
    response = await call_next(request)
    response.headers.update(_HEADERS)
    return response


def build_app(explorer: Explorer, access_token: str) -> Starlette:
    """Serve the page's own files, which hold no data, to anyone. Everything under /api needs `?token=`."""
    one_at_a_time = Lock()

    async def only_with_token(request: Request, call_next: RequestResponseEndpoint) -> Response:
        if not secrets.compare_digest(request.query_params.get("token", "").encode(), access_token.encode()):
            return _refusal(
                "The access token is missing, or is that of an earlier start. Open the whole URL that hrope-explore "
                "printed. To return to a view, add the part of its address that begins with #.",
                403,
            )
        return await call_next(request)

    def route(answer: Callable[[Query], dict[str, Any]]) -> Route:
        def respond(body: bytes) -> Response:
            try:
                with one_at_a_time:
                    return JSONResponse(answer(Query.model_validate_json(body)))
            except ValidationError as error:
                fault = error.errors()[0]
                return _refusal(f"The {(fault['loc'] or ['request'])[-1]} cannot be read: {fault['msg']}.")
            except HropeError as error:
                return _refusal(str(error))

        async def endpoint(request: Request) -> Response:
            body = b""
            try:
                async for part in request.stream():  # to its end, or a browser would not read our answer
                    body += part[: _MOST_BYTES + 1 - len(body)]
            except ClientDisconnect:  # the tab was closed or reloaded
                return _refusal("The request was cut off.")
            if len(body) > _MOST_BYTES:
                return _refusal("The text is far longer than this model reads. Paste a few paragraphs.", 413)
            return await run_in_threadpool(respond, body)

        return Route(f"/{answer.__name__}", endpoint, methods=["POST"])

    api = [
        Route("/runs", lambda _: JSONResponse(explorer.listing())),
        *map(route, (explorer.documents, explorer.view, explorer.point)),
    ]
    routes = [
        Mount("/api", routes=api, middleware=[Middleware(BaseHTTPMiddleware, dispatch=only_with_token)]),
        Mount("/", StaticFiles(directory=Path(__file__).with_name("page"), html=True)),
    ]
    return Starlette(routes=routes, middleware=[Middleware(BaseHTTPMiddleware, dispatch=_only_our_page)])


def listen(port: int) -> socket.socket:
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        raise HropeError(
            f"Cannot listen on port {port}: {os.strerror(error.errno or 0)}. Choose another, or port=0 for a free one."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # else each small answer waits 40 ms
    return listener


def serve(explorer: Explorer, listener: socket.socket, access_token: str) -> None:
    config = uvicorn.Config(build_app(explorer, access_token), log_level="warning", lifespan="off")
    uvicorn.Server(config).run([listener])
