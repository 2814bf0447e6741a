"""JSON over HTTP with an inference server. Nothing here imports torch."""

import os
from typing import Any

import httpx

from distill.errors import DistillError

KEY_VARIABLE = "DISTILL_API_KEY"  # not OPENAI_API_KEY, which is another service's secret
TIMEOUT = httpx.Timeout(3600, connect=10)  # seconds; a request may queue behind many long replies


class Unavailable(DistillError):
    """The server is down or busy, so the same request may succeed later."""


class Client:
    def __init__(self, url: str) -> None:
        """`url` is the server's root, with or without `/v1`. Threads may share a client."""
        if "@" in url or "?" in url:
            raise DistillError(f"A server's address is written to disk, so it takes no key: set {KEY_VARIABLE}.")
        self.url = (url if "://" in url else f"http://{url}").strip().rstrip("/").removesuffix("/v1")
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise DistillError(f"{KEY_VARIABLE} holds characters that no key has.")
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        self._http = httpx.Client(headers=headers, timeout=TIMEOUT, limits=httpx.Limits(max_connections=None))

    def request(self, path: str, body: dict[str, Any] | None = None) -> httpx.Response:
        """A POST of `body`, or else a GET. Any answer but a success is an error."""
        try:
            answer = self._http.request("GET" if body is None else "POST", self.url + path, json=body)
        except (httpx.InvalidURL, httpx.UnsupportedProtocol):
            raise DistillError(f"'{self.url}' is not an address such as http://localhost:8000.") from None
        except httpx.RequestError as error:
            raise Unavailable(f"The server at {self.url} does not answer ({error!r}).") from None
        if answer.is_success:
            return answer
        if (status := answer.status_code) in (401, 403):
            raise DistillError(
                f"The server at {self.url} wants {'another' if self._key else 'a'} key in {KEY_VARIABLE}."
            )
        said = answer.text.replace(self._key, "…") if self._key else answer.text
        kind = Unavailable if status in (408, 429) or status >= 500 else DistillError
        raise kind(f"The server at {self.url} answers {path} with {status}: {' '.join(said.split())[:300]!r}")

    def json(self, path: str, body: dict[str, Any] | None = None) -> Any:
        try:
            return self.request(path, body).json()
        except ValueError:
            raise DistillError(f"The server at {self.url} does not answer {path} with JSON.") from None
