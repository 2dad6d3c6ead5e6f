"""Put a function in a server's place: over HTTP on loopback, or with no socket at all."""

import contextlib
import json
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

import httpx

from samedraw import check
from samedraw.check.client import Client, Response


@dataclass
class Call:
    path: str
    body: dict | None
    headers: dict
    """With names in lower case."""


@dataclass
class Answer:
    content: dict | bytes
    status: int = 200
    headers: dict = field(default_factory=dict)

    @property
    def data(self):
        is_raw = isinstance(self.content, bytes)
        return self.content if is_raw else json.dumps(self.content).encode()


class _Server(ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, request, address):
        """A checker that gives up closes its connections, which is no error here."""


@contextlib.contextmanager
def serving(answer):
    """Yield the URL of a server that gives each `Call` to `answer`, which returns an `Answer`."""
    errors = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            length = int(self.headers.get("Content-Length", 0))
            body = json.loads(self.rfile.read(length)) if length else None
            headers = {name.lower(): value for name, value in self.headers.items()}
            try:
                reply = answer(Call(self.path, body, headers))
            except Exception as error:
                errors.append(error)
                raise
            data = reply.data
            self.send_response(reply.status)
            for name, value in ({"Content-Length": len(data)} | reply.headers).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(data)

        do_POST = do_GET

        def log_message(self, *_):
            pass

    with _Server(("127.0.0.1", 0), Handler) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
            thread.join()
    if errors:
        raise errors[0]


@contextlib.contextmanager
def direct(**servers):
    """Have `samedraw.check` call each function in place of http://NAME, with no socket."""

    def send(client, requests, receive):
        answer = servers[client.url.removeprefix("http://")]
        for index, request in enumerate(requests):
            headers = {name.lower(): value for name, value in request.headers.items()}
            reply = answer(Call(request.path, request.body, headers))
            receive(index, Response(reply.status, reply.data))

    with mock.patch.object(Client, "send", send):
        yield


def run(server, **options):
    with direct(server=server):
        return check.run("http://server", **options)


def forwarding(url):
    """A real server as a function. It is asked only once for each seeded request."""
    client, cache = httpx.Client(base_url=url, trust_env=False, timeout=600), {}

    def forward(call):
        rank = {name: value for name, value in call.headers.items() if name.startswith("x-")}
        key = json.dumps([call.path, call.body, rank])
        if key not in cache or "seed" not in (call.body or {}):
            method = "GET" if call.body is None else "POST"
            cache[key] = client.request(method, call.path, json=call.body, headers=rank)
        reply = cache[key]
        is_json = "json" in reply.headers.get("content-type", "")
        return Answer(reply.json() if is_json else reply.content, reply.status_code)

    return forward
