"""The explorer's web server. It listens on loopback, and gives data only to its own page, with the access token."""

import os
import secrets
import socket
from asyncio import wrap_future
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import uvicorn
from pydantic import ValidationError
from starlette.applications import Starlette
from starlette.middleware.base import BaseHTTPMiddleware, RequestResponseEndpoint
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.staticfiles import StaticFiles

from hrope.core.errors import HropeError
from hrope.explorer.views import Explorer, Query

_MOST_BYTES = 1_000_000  # in a request
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",  # the page's URL has the access token
    "Cache-Control": "no-cache",
}
_WORKER = ThreadPoolExecutor(1)  # the explorer answers one query at a time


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
    """Serve the page's own files, which hold no data, to anyone. Everything under /api needs `?token=`."""
    app = Starlette()
    app.add_middleware(BaseHTTPMiddleware, dispatch=partial(_guard, access_token))
    app.add_route("/api/runs", lambda _: JSONResponse(explorer.listing()))
    for answer in (explorer.documents, explorer.view, explorer.point):
        app.add_route(f"/api/{answer.__name__}", partial(_respond, answer), methods=["POST"])
    app.mount("/", StaticFiles(directory=Path(__file__).with_name("page"), html=True))
    uvicorn.Server(uvicorn.Config(app, log_level="warning", lifespan="off")).run([listener])


async def _guard(access_token: str, request: Request, call_next: RequestResponseEndpoint) -> Response:
    """Refuse other hosts, other sites' pages and a wrong token. Any port will do, since an SSH tunnel may change it."""
    host = request.headers.get("host", "")
    is_local = host.partition(":")[0] in ("127.0.0.1", "localhost")
    if not is_local or request.headers.get("origin", f"http://{host}") != f"http://{host}":
        return _refusal("The explorer answers only its own page, at 127.0.0.1 or localhost.", 403)
    has_token = secrets.compare_digest(request.query_params.get("token", "").encode(), access_token.encode())
    if request.scope["path"].startswith("/api") and not has_token:  # the router goes by this same path
        return _refusal(
            "The access token is missing, or is that of an earlier start. Open the whole URL that hrope-explore "
            "printed. To return to a view, add the part of its address that begins with #.",
            403,
        )
    response = await call_next(request)
    response.headers.update(_HEADERS)
    return response


async def _respond(answer: Callable[[Query], object], request: Request) -> Response:
    body = b""
    try:
        async for part in request.stream():  # to its end, or a browser would not read our answer
            body += part[: _MOST_BYTES + 1 - len(body)]
        if len(body) > _MOST_BYTES:
            return _refusal("The text is far longer than this model reads. Paste a few paragraphs.", 413)
        query = Query.model_validate_json(body)
        return JSONResponse(await wrap_future(_WORKER.submit(answer, query)))
    except ClientDisconnect:  # the tab was closed or reloaded
        return _refusal("The request was cut off.")
    except ValidationError as error:
        fault = error.errors()[0]
        return _refusal(f"The {(fault['loc'] or ['request'])[-1]} cannot be read: {fault['msg']}.")
    except HropeError as error:
        return _refusal(str(error))


def _refusal(message: str, status: int = 400) -> Response:
    return JSONResponse({"error": message.encode(errors="replace").decode()}, status, _HEADERS)
