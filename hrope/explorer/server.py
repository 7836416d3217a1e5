"""The explorer's web server. It listens on loopback, and answers only its own page."""

import os
import socket
from collections.abc import Awaitable, Callable
from pathlib import Path
from threading import Lock
from typing import Any

import uvicorn
from pydantic import ValidationError
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from hrope.core.errors import HropeError
from hrope.explorer.views import Explorer, Query

_MOST_BYTES = 1_000_000
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def _refusal(message: str, status: int = 400) -> Response:
    return JSONResponse({"error": message.encode(errors="replace").decode()}, status)


async def _only_our_page(request: Request, call_next: Callable[[Request], Awaitable[Response]]) -> Response:
    """Any port will do, since a tunnel to a GPU box may change it. Another site's page has another Origin."""
    host = request.headers.get("host", "")
    is_local = host.partition(":")[0] in ("127.0.0.1", "localhost")
    if not is_local or request.headers.get("origin", f"http://{host}") != f"http://{host}":
        return _refusal("The explorer answers only its own page, at 127.0.0.1 or localhost.", 403)
    response = await call_next(request)
    response.headers.update(_HEADERS)
    return response


def build_app(explorer: Explorer) -> Starlette:
    one_at_a_time = Lock()

    def route(answer: Callable[[Query], dict[str, Any]]) -> Route:
        def respond(body: bytes) -> Response:
            try:
                with one_at_a_time:
                    return JSONResponse(answer(Query.model_validate_json(body)))
            except ValidationError as error:
                return _refusal(f"The request cannot be read: {error.errors()[0]['msg']}.")
            except HropeError as error:
                return _refusal(str(error))

        async def endpoint(request: Request) -> Response:
            body = b""
            async for part in request.stream():  # to its end, or a browser would not read our answer
                body += part[: _MOST_BYTES + 1 - len(body)]
            if len(body) > _MOST_BYTES:
                return _refusal("The text is far longer than this model reads. Paste a few paragraphs.", 413)
            return await run_in_threadpool(respond, body)

        return Route(f"/api/{answer.__name__}", endpoint, methods=["POST"])

    routes = [
        Route("/api/runs", lambda _: JSONResponse(explorer.listing())),
        *map(route, (explorer.documents, explorer.view, explorer.point)),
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


def serve(explorer: Explorer, listener: socket.socket) -> None:
    uvicorn.Server(uvicorn.Config(build_app(explorer), log_level="warning", lifespan="off")).run([listener])
