"""Refuses the requests that the page has no use for.

Left alone, Gradio fetches any public URL that a request names as a file, relays URLs, runs ffmpeg on screen
recordings, and serves the folders that its environment variables name. Its size limit holds for each file of an
upload, and for no other request.
"""

import json
import os
import re
from pathlib import Path

from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from espnet2_aac.demo import route
from espnet2_aac.demo.limits import MAX_MEGABYTES

_UPLOADS = (route.PATH, "/gradio_api/upload")
_FILE = "/gradio_api/file="
_NEEDED = re.compile(
    r"/(|config|theme\.css|favicon\.ico|manifest\.json|(assets|static|svelte)/.+"
    r"|gradio_api/(app_id|info|upload_progress|queue/(join|data)|heartbeat/\w+|cancel|reset))/?"
)
_MAX_OTHER_BYTES = 100_000
_FORM_BYTES = 10_000  # around an uploaded file


class Guard:
    """`folder` holds the uploads, and what is made from them."""

    def __init__(self, app: ASGIApp, folder: Path) -> None:
        self._app, self._folder = app, folder.resolve()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request = Request(scope, receive)
        if not (refusal := self._refusal(request)) and request.method == "POST" and scope["path"] not in _UPLOADS:
            body = await request.body()
            refusal, receive = self._refusal_of_body(body), _replaying(body, receive)
        await (JSONResponse({"error": refusal[1]}, refusal[0]) if refusal else self._app)(scope, receive, send)

    def _refusal(self, request: Request) -> tuple[int, str] | None:
        path, size = request.scope["path"], int(request.headers.get("content-length", 0))
        if "transfer-encoding" in request.headers:
            return 411, "a request must state its Content-Length"
        if path in _UPLOADS:
            too_large = size > MAX_MEGABYTES * 10**6 + _FORM_BYTES
            return (413, f"the file is over the limit of {MAX_MEGABYTES} MB") if too_large else None
        if size > _MAX_OTHER_BYTES:
            return 413, f"the request is over the limit of {_MAX_OTHER_BYTES:,} bytes"
        if path.startswith(_FILE):
            return None if self._is_ours(path.removeprefix(_FILE)) else (403, "only uploads are served")
        return None if _NEEDED.fullmatch(path) else (404, "there is no such page")

    def _refusal_of_body(self, body: bytes) -> tuple[int, str] | None:
        objects: list[dict[str, object]] = []
        try:
            json.loads(body, object_hook=objects.append)
        except (ValueError, RecursionError):
            return 400, "the request is not JSON"
        if not all(self._is_ours(entry["path"]) for entry in objects if "path" in entry):
            return 403, "only uploads are read"
        return None

    def _is_ours(self, path: object) -> bool:
        if not isinstance(path, str) or "\0" in path or not os.path.isabs(path):
            return False
        return Path(os.path.realpath(path)).is_relative_to(self._folder)


def _replaying(body: bytes, receive: Receive) -> Receive:
    unread: list[Message] = [{"type": "http.request", "body": body}]

    async def replay() -> Message:
        return unread.pop() if unread else await receive()

    return replay
