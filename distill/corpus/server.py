"""The corpus's replies from a server, which is checked to be the target and may be away for a while."""

import random
import re
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from threading import Event
from typing import TypeVar

import torch

from distill.console import say
from distill.corpus.client import Client, Unavailable
from distill.decoding.loop import Reply
from distill.errors import DistillError
from distill.sampling import Sampler
from distill.target.loading import Target

T = TypeVar("T")
PATIENCE = 300  # seconds that a server may be away, which is time to restart it
PROBES = (
    "Write a short story about a lighthouse.",
    "What should I cook tonight, and why?",
    "Explain how a bicycle works.",
    "Give me advice for my first day at work.",
)
PROBE_TOKENS = 32
# The share of the server's greedy tokens that are the target's own first choice. Rounding costs the same weights a few
# in a hundred. Quantisation costs as much as a fine-tune does, so a quantised copy must be named as one.
AGREEMENT, QUANTISED_AGREEMENT = 0.92, 0.6
QUANTISED = r"(gguf|ud|bnb|quantized)*(i?q\d|awq|gptq|(nv|mx)?fp[48]|int[48]|nf4|w[48]a|[48]bit)"


class Server:
    def __init__(self, url: str, target: Target, concurrency: int) -> None:
        self.client, self.target, self.concurrency = Client(url), target, concurrency
        self.model, self.was_away, self.sends_ids = "", False, True
        self._check()

    def write(
        self, prompts: list[list[int]], limits: list[int], sampler: Sampler, rng: random.Random
    ) -> Iterator[Reply]:
        """A finished reply for each prompt, in their order. A repeated request has the same seed."""
        replies = [Reply(index, *request) for index, request in enumerate(zip(prompts, limits, strict=True))]
        seeds, stopped = [rng.getrandbits(31) for _ in replies], Event()
        pool = ThreadPoolExecutor(self.concurrency)
        try:
            yield from pool.map(
                lambda r, seed: self._retry(partial(self._complete, r, sampler, seed), stopped), replies, seeds
            )
        finally:
            stopped.set()
            pool.shutdown(wait=False, cancel_futures=True)
        if self.was_away:  # what came back may be another model
            self.was_away = False
            self._retry(self._check, Event())

    def _retry(self, attempt: Callable[[], T], stopped: Event) -> T:
        pause, deadline = 0.25, None
        while True:
            try:
                return attempt()
            except Unavailable as error:
                if not self.was_away and not stopped.is_set():
                    self.was_away = True
                    say(f"{error} Trying again for {PATIENCE} s.")
                deadline = deadline or time.monotonic() + PATIENCE
                if time.monotonic() > deadline or stopped.wait(pause * random.uniform(0.5, 1.5)):
                    raise DistillError(f"{error} The finished shards are kept: run the command again.") from None
                pause = min(2 * pause, 15)

    def _complete(self, reply: Reply, sampler: Sampler, seed: int) -> Reply:
        chat, stops, where = self.target.chat, self.target.stop_tokens, f"The server at {self.client.url}"
        answer = self.client.complete(self.model, reply.prompt, reply.limit, sampler, stops, seed)
        if not (tokens := answer.tokens):
            self.sends_ids = False
            tokens = chat.tokens(answer.text) + chat.tokens(chat.ending[0]) * (answer.finish_reason == "stop")
        if not tokens:
            raise DistillError(f"{where} answers with an empty completion.")
        if not 0 <= min(tokens) <= max(tokens) < len(self.target.head):
            raise DistillError(f"{where} has another vocabulary than {self.target.name}.")
        end = next((at for at, token in enumerate(tokens, 1) if token in stops), len(tokens))
        reply.tokens = tokens[: min(end, reply.limit)]
        reply.finish_reason = "stop" if reply.tokens[-1] in stops else answer.finish_reason
        return reply

    def _check(self) -> None:
        """Chooses the served model that is the target: a name proves little, so its greedy text is compared."""
        target, listed = self.target, self.client.json("/v1/models")
        try:
            names = {str(card["id"]): f"{card['id']} {card.get('root') or ''}" for card in listed["data"]}
        except (LookupError, TypeError):
            raise DistillError(f"The server at {self.client.url} does not list its models.") from None
        copy = re.compile(re.escape(_letters(target.name.rpartition("/")[2])) + QUANTISED)
        named = {name: bool(copy.search(_letters(text))) for name, text in names.items()}
        found = {}
        for name in sorted(names, key=lambda name: not named[name])[:8]:  # a base model and its adapters, say
            self.model = name
            found[name] = self._agreement()
        self.model = max(found, key=found.__getitem__, default="")
        share = found.get(self.model, 0)
        if share < (QUANTISED_AGREEMENT if named.get(self.model) else AGREEMENT):
            raise DistillError(
                f"The server at {self.client.url} does not serve {target.name}: of the greedy tokens of its "
                f"'{self.model}', {share:.0%} are the target's. "
                "Name a quantised copy after the target and then its format, as in NAME-Q4_K_M or NAME-AWQ."
            )
        say(f"The server's '{self.model}' agrees with the target on {share:.0%} of its greedy tokens.")
        if not self.sends_ids:
            say("It returns no token ids, so its text is tokenised anew.")

    @torch.no_grad()
    def _agreement(self) -> float:
        target, same = self.target, []
        for words in PROBES:
            prompt = target.chat.prompt([{"role": "user", "content": words}])[-target.position_limit // 2 :]
            limit = min(PROBE_TOKENS, target.position_limit - len(prompt))
            said = self._complete(Reply(0, prompt, limit), Sampler(0.0), 0).tokens
            tokens = torch.tensor([prompt + said], device=target.device)
            logits = target.head(target.states(tokens).final[0, len(prompt) - 1 : -1]).float()
            chosen = logits.gather(1, tokens[0, len(prompt) :, None])[:, 0]
            same += (chosen >= logits.amax(1)).tolist()
        return sum(same) / len(same)


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())
