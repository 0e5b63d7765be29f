"""HTTP servers on loopback: one for files, and one that answers as OpenAI does."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class _Server(ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, request, client_address):
        """Clients that hang up or are killed are part of the tests."""


@contextmanager
def serve(respond):
    """`respond(handler, body)` answers each request. Yields the server's address."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def do_GET(self):
            respond(self, self.rfile.read(int(self.headers.get("Content-Length", 0))))

        do_POST = do_HEAD = do_GET

        def send(self, status, body, headers=(), cut=None):
            data = body if isinstance(body, bytes) else json.dumps(body).encode()
            kind = "text/html" if isinstance(body, bytes) else "application/json"
            with suppress(ConnectionError):
                self.send_response(status)
                for name, value in {"Content-Type": kind, "Content-Length": len(data), **dict(headers)}.items():
                    self.send_header(name, str(value))
                self.end_headers()
                self.wfile.write(b"" if self.command == "HEAD" else data[:cut])
            self.close_connection = cut is not None

        def log_message(self, *_):
            pass

    with _Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


class Files:
    """Serves `files` by name, with ranges. With `cut`, a response from the start breaks off after so many bytes."""

    def __init__(self, files, cut=None, ranges=True):
        self.files, self.cut, self.ranges, self.offsets = files, cut, ranges, []

    def __call__(self, handler, _):
        data = self.files.get(handler.path.partition("?")[0].lstrip("/"))
        offset = int(handler.headers.get("Range", "bytes=0-")[6:-1]) * self.ranges
        self.offsets.append(offset)
        if data is None:
            handler.send(404, b"")
        else:
            handler.send(206 if offset else 200, data[offset:] if offset else data, cut=None if offset else self.cut)


def completion(content, finish_reason="stop", refusal=None):
    message = {"role": "assistant", "content": content, "refusal": refusal}
    return 200, {
        "id": "1", "object": "chat.completion", "created": 0, "model": "mixer-1",
        "choices": [{"index": 0, "message": message, "finish_reason": finish_reason}],
        "usage": {"prompt_tokens": 40, "completion_tokens": 12, "total_tokens": 52},
    }  # fmt: skip


def failure(status, headers=(), **error):
    return status, {"error": {"message": "no", **error}}, headers


class ChatServer:
    """Gives the `script`'s answers in turn, and then `default(request)`."""

    def __init__(self):
        self.script, self.requests, self.paths, self._lock = [], [], set(), threading.Lock()
        self.default = self.good

    @staticmethod
    def good(request):
        *_, first, second = request["messages"][0]["content"].split("\n")
        return completion(f"{' '.join(first.split()[:8])} mixes with {' '.join(second.split()[:8])}")

    @property
    def prompts(self):
        return [request["messages"][0]["content"] for request in self.requests]

    def __call__(self, handler, body):
        request = json.loads(body)
        with self._lock:
            self.requests.append(request)
            self.paths.add(handler.path)
            answer = self.script.pop(0) if self.script else self.default
        handler.send(*(answer(request) if callable(answer) else answer))
