"""An HTTP API on loopback, whose answers a test decides."""

import json
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit


@dataclass
class Reply:
    """`body` is sent as it is if it is bytes, and else as JSON. With `cut`, the connection closes after half of it."""

    body: object = b""
    status: int = 200
    headers: dict = field(default_factory=dict)
    cut: bool = False
    has_length: bool = True


@dataclass
class Asked:
    path: str
    query: dict
    headers: object
    body: bytes

    def __getitem__(self, name):
        """A numeric parameter; 0 if it is not there."""
        return int(self.query.get(name, 0))


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url, body = urlsplit(self.path), self.rfile.read(int(self.headers.get("Content-Length", 0)))
        asked = Asked(unquote(url.path[1:]), dict(parse_qsl(url.query)), self.headers, body)
        self.server.asked.append(asked)
        reply = self.server.routes[asked.path if asked.path in self.server.routes else asked.path.split("/")[0] + "/*"]
        if callable(reply):
            reply = reply(asked)
        reply = reply if isinstance(reply, Reply) else Reply(reply)
        content = reply.body if isinstance(reply.body, bytes) else json.dumps(reply.body).encode()
        self.send_response(reply.status if len(self.server.asked) < 1000 else 410)
        length = {"Content-Length": len(content)} if reply.has_length else {}
        for name, value in {"Content-Type": "application/json", **length, **reply.headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content[: len(content) // 2] if reply.cut else content)

    do_POST = do_GET

    def log_message(self, *_):
        pass


def in_turn(*replies):
    """A route that gives these one after the other, and then the last for ever."""
    left = list(replies)
    return lambda asked: left.pop(0) if len(left) > 1 else left[0]


@contextmanager
def api_server():
    """Its `routes` have a reply, or a function that gives one, by path or by `first/*`. `asked` has the requests."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.routes, server.asked, server.url = {}, [], f"http://127.0.0.1:{server.server_port}/"
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server
        server.shutdown()
