"""The viewer's web server, which only the holder of its URL can use, and only from this machine."""

import secrets
import socket
import webbrowser
from contextlib import suppress
from pathlib import Path
from threading import Thread

from monai_ext.errors import InputError, ResourceError, describe_error
from monai_ext.io.files import require_content

try:
    import uvicorn
    from starlette.applications import Starlette
    from starlette.datastructures import Headers
    from starlette.middleware import Middleware
    from starlette.middleware.trustedhost import TrustedHostMiddleware
    from starlette.requests import Request
    from starlette.responses import PlainTextResponse, Response
    from starlette.routing import Mount
    from starlette.staticfiles import StaticFiles
    from starlette.types import ASGIApp, Receive, Scope, Send
except ModuleNotFoundError as error:
    raise ResourceError(
        f'review needs {error.name}. In the repository, run: pip install ".[review]"'
    ) from error

from monai_ext.review.api import ReviewApi
from monai_ext.review.cases import CaseLoader

LOOPBACK_ADDRESS = "127.0.0.1"
RESPONSE_HEADERS = {
    "Cache-Control": "no-store",  # Scans must not remain in the browser's cache.
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class AccessMiddleware:
    """Reject a request whose path does not start with `token`, or that comes from another origin's page."""

    def __init__(self, app: ASGIApp, token: str) -> None:
        self.app, self.token = app, token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        has_token = secrets.compare_digest(scope["raw_path"].split(b"/")[1], self.token.encode())
        if has_token and headers.get("origin") in (None, f"http://{headers['host']}"):
            await self.app(scope, receive, send)
        else:
            await PlainTextResponse("Open the URL that `review` printed.", 403)(scope, receive, send)


def serve_review(
    scans: Path, results_dir: Path, port: int, open_browser: bool, key_path: Path | None = None
) -> None:
    """Serve the viewer until the process is interrupted, and then update the tables.

    Args:
        scans: the input of `segment`.
        results_dir: its output.
        port: the TCP port on the loopback interface. 0 selects a free one.
        open_browser: whether to open the viewer in the default browser.
        key_path: the `pseudonym_key` of `segment`, if it had one.
    """
    require_content(scans)
    loader = CaseLoader(scans.absolute(), results_dir.absolute(), key_path)
    try:
        listener = socket.create_server((LOOPBACK_ADDRESS, port))
    except (OSError, OverflowError) as error:
        raise ResourceError(
            f"Cannot listen on port {port}: {error}. Use another --port, or omit it."
        ) from error
    with listener:
        # Connections inherit this. Without it, delayed ACKs can add 40 ms to a response.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        api, token = ReviewApi(loader), secrets.token_urlsafe(16)
        config = uvicorn.Config(
            _build_app(api, token),
            headers=list(RESPONSE_HEADERS.items()),
            lifespan="off",
            ws="none",
            log_level="warning",
        )
        url = f"http://{LOOPBACK_ADDRESS}:{listener.getsockname()[1]}/{token}/"
        print(f"Review at {url}\nDecisions are saved as you make them. Press Ctrl+C to stop.", flush=True)
        if open_browser:
            Thread(target=webbrowser.open, args=(url,), daemon=True).start()
        api.tables.request_update()  # The previous server may have been killed before its last update.
        with suppress(KeyboardInterrupt):
            uvicorn.Server(config).run([listener])
    api.tables.close()
    if api.tables.error:
        raise ResourceError(api.tables.error)


def _build_app(api: ReviewApi, token: str) -> Starlette:
    page = Mount("/", StaticFiles(directory=Path(__file__).with_name("static"), html=True))
    return Starlette(
        routes=[Mount(f"/{token}", routes=[*api.routes, page])],
        middleware=[
            # Against DNS rebinding. Any port is allowed, for SSH tunnels.
            Middleware(TrustedHostMiddleware, allowed_hosts=[LOOPBACK_ADDRESS, "localhost"]),
            Middleware(AccessMiddleware, token),
        ],
        exception_handlers=dict.fromkeys((InputError, OSError, MemoryError), _report_error),
    )


def _report_error(request: Request, error: Exception) -> Response:
    return PlainTextResponse(describe_error(error).encode(errors="backslashreplace"), 422)
