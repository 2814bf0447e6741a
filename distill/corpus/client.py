"""Requests to an OpenAI-compatible server: vLLM, SGLang or llama.cpp. Prompts go out as token ids."""

import os
from dataclasses import dataclass
from typing import Any

import httpx

from distill.errors import DistillError
from distill.sampling import Sampler
from distill.settings.data import KEY_VARIABLE, check_address

TIMEOUT = httpx.Timeout(3600, connect=10)  # seconds; a request may queue behind many long replies


class Unavailable(DistillError):
    """The server is down or busy, so the same request may succeed later."""


@dataclass(frozen=True)
class Answer:
    tokens: list[int]  # empty if the server sends only text
    text: str
    finish_reason: str  # "stop" or "length"


class Client:
    def __init__(self, url: str) -> None:
        """`url` is the server's root, with or without `/v1`. Threads may share a client."""
        check_address(url)
        self.url = (url if "://" in url else f"http://{url}").strip().rstrip("/").removesuffix("/v1")
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise DistillError(f"{KEY_VARIABLE} holds characters that no key has.")
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        self._http = httpx.Client(headers=headers, timeout=TIMEOUT, limits=httpx.Limits(max_connections=None))

    def complete(
        self, model: str, prompt: list[int], limit: int, sampler: Sampler, stops: set[int], seed: int, **more: Any
    ) -> Answer:
        """Every setting is sent, so that no default of the server's applies. An engine ignores the others' keys."""
        body = {"model": model, "prompt": prompt, "max_tokens": limit, "seed": seed}
        body |= {"temperature": sampler.temperature, "top_p": sampler.top_p, "top_k": sampler.top_k or -1}
        body |= {"min_p": sampler.min_p, "presence_penalty": 0, "frequency_penalty": 0}
        # vLLM and SGLang
        body |= {"repetition_penalty": sampler.repetition_penalty, "stop_token_ids": sorted(stops)}
        body |= {"return_token_ids": True, "skip_special_tokens": False}
        # llama.cpp, which would apply the temperature last
        body |= {"repeat_penalty": sampler.repetition_penalty, "repeat_last_n": len(prompt) + limit}
        body |= {"samplers": ["penalties", "temperature", "top_k", "top_p", "min_p"]}
        body |= {"return_tokens": True, "verbose": True}
        answer = self.json("/v1/completions", body | more)
        try:
            choice = answer["choices"][0]
            if choice["finish_reason"] not in ("stop", "length"):
                raise Unavailable(f"The server at {self.url} broke off a reply.")
            tokens = list(map(int, choice.get("token_ids") or answer.get("__verbose", {}).get("tokens") or []))
            text = choice.get("text", "") if tokens else choice["text"]
            read = (answer.get("usage") or {}).get("prompt_tokens", len(prompt))
        except (LookupError, TypeError, AttributeError, ValueError):
            raise DistillError(f"The server at {self.url} does not answer with a completion.") from None
        if read != len(prompt):
            raise DistillError(f"The server read {read} tokens of a prompt of {len(prompt)}. Raise its context.")
        return Answer(tokens, text or "", choice["finish_reason"])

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
