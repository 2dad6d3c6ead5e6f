"""HTTP to one server, with bounded time, concurrency and size of reply.

It follows no redirect and uses no proxy, so nothing goes anywhere but to the URL that it is given.
"""

import asyncio
import os
import ssl
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import httpx

from samedraw.check.records import CheckError, Request

LARGEST_REPLY = 2**24
_LONGEST_QUOTE = 300
_PAUSES = (0.1, 0.5, 2)
# Any other status is about the request itself: the server refused it, or failed on it.
_CANNOT_GO_ON = {
    401: "wants an API key: put it in {variable}",
    403: "did not accept the API key in {variable}",
    408: "timed out",
    429: "is limiting requests: try a lower --concurrency",
    502: "is not reachable behind its gateway",
    503: "is not ready, or is overloaded",
    504: "timed out behind its gateway",
}


class Response(NamedTuple):
    status: int
    body: bytes


class Client:
    def __init__(self, url: str, key_variable: str, concurrency: int, timeout: float) -> None:
        self.url = _base_url(url, key_variable)
        self._key_variable, self._concurrency, self._timeout = key_variable, concurrency, timeout
        self._key = os.environ.get(key_variable, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise CheckError(f"{key_variable} has a character that a header cannot hold")
        self._tls = ssl.create_default_context()

    @property
    def has_key(self) -> bool:
        return bool(self._key)

    def without_key(self, text: str) -> str:
        """Hide the key in a model's name or a completion. A short key may be a word, and stays."""
        return text.replace(self._key, "[key]") if len(self._key) >= 8 else text

    def quote(self, text: str) -> str:
        """A server's message, on one short line, and without the key that it may quote."""
        line = " ".join((text.replace(self._key, "[key]") if self._key else text).split())
        return line if len(line) <= _LONGEST_QUOTE else line[:_LONGEST_QUOTE] + "..."

    def fetch(self, requests: Sequence[Request]) -> list[Response]:
        """Send all together, and return the responses in the same order."""
        responses: dict[int, Response] = {}
        self.send(requests, responses.__setitem__)
        return [responses[index] for index in range(len(requests))]

    def send(self, requests: Sequence[Request], receive: Callable[[int, Response], None]) -> None:
        """Hand each response to `receive` as it arrives. The first `CheckError` ends them all."""
        asyncio.run(self._send(iter(enumerate(requests)), receive))

    async def _send(
        self, queue: Iterator[tuple[int, Request]], receive: Callable[[int, Response], None]
    ) -> None:
        async def work(http: httpx.AsyncClient) -> None:
            for index, request in queue:
                receive(index, await self._within_timeout(http, request))

        headers = {"Accept-Encoding": "identity"}
        if self._key:
            headers["Authorization"] = f"Bearer {self._key}"
        async with httpx.AsyncClient(
            headers=headers,
            verify=self._tls,
            trust_env=False,
            timeout=None,
            # A balancer picks a replica for each connection, so each request has its own.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
        ) as http:
            workers = [asyncio.create_task(work(http)) for _ in range(self._concurrency)]
            try:
                await asyncio.gather(*workers)
            finally:
                for worker in workers:
                    worker.cancel()
                await asyncio.gather(*workers, return_exceptions=True)

    async def _within_timeout(self, http: httpx.AsyncClient, request: Request) -> Response:
        try:
            return await asyncio.wait_for(self._with_retries(http, request), self._timeout)
        except asyncio.TimeoutError:
            problem = f"gave no whole reply within the --timeout of {self._timeout:g} s"
        except httpx.ConnectError as error:
            problem = f"cannot be reached ({self.quote(str(error))}). Is the server running?"
        except httpx.HTTPError as error:
            problem = f"broke off a reply ({self.quote(str(error)) or type(error).__name__})"
        raise CheckError(f"{self.url} {problem}")

    async def _with_retries(self, http: httpx.AsyncClient, request: Request) -> Response:
        """Retry after a reset. A server with a short queue resets some connections of a burst."""
        for pause in _PAUSES:
            try:
                return await self._request(http, request)
            except httpx.ReadError:
                await asyncio.sleep(pause)
        return await self._request(http, request)

    async def _request(self, http: httpx.AsyncClient, request: Request) -> Response:
        method = "GET" if request.body is None else "POST"
        url = self.url + request.path
        async with http.stream(method, url, json=request.body, headers=request.headers) as reply:
            status = reply.status_code
            if problem := _CANNOT_GO_ON.get(status):
                problem = problem.format(variable=self._key_variable)
                raise CheckError(f"{self.url} {problem} (status {status})")
            if reply.is_redirect:
                raise CheckError(f"{url} redirects elsewhere (status {status}): give that URL")
            body = bytearray()
            async for part in reply.aiter_raw():
                body += part
                if len(body) > LARGEST_REPLY:
                    raise CheckError(f"{url} sent a reply of more than {LARGEST_REPLY >> 20} MiB")
        return Response(status, bytes(body))


def _base_url(text: str, key_variable: str) -> str:
    """Check a URL, and drop the path that an OpenAI client would have at its end, such as /v1."""
    try:
        url = httpx.URL(text)
    except httpx.InvalidURL:
        raise CheckError("the server's URL is not valid") from None
    if url.userinfo or url.query or url.fragment:
        raise CheckError(f"a URL may have no password, query or fragment: use {key_variable}")
    if not url.host or (url.port or 0) > 65535:
        raise CheckError(f"{text} has no valid host and port")
    base = str(url).rstrip("/")
    for end in ("/v1/chat/completions", "/v1/completions", "/v1/models", "/v1"):
        base = base.removesuffix(end)
    return base
