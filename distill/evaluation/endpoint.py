"""Accepted length and speed on a running server, from its own counters."""

import re
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from difflib import SequenceMatcher
from itertools import count
from typing import Any

from distill.corpus.client import Answer, Client, Unavailable
from distill.corpus.reader import Prompt
from distill.decoding.loop import Reply
from distill.errors import DistillError
from distill.evaluation.counters import Counters, summarise
from distill.evaluation.live import encode, take_turns
from distill.sampling import Sampler
from distill.target.loading import Target

ENGINES = {"vllm": "vllm", "sglang": "sglang", "llamacpp": "llama.cpp"}  # by what `/v1/models` calls the owner
SAMPLE = re.compile(r"^\w+:spec_decode_num_(\w+)_total(?:\{(.*)\})? (\S+)", re.MULTILINE)
EXACT_BELOW = 1e6  # llama.cpp prints its counters with six digits
Counts = Counter[str | int]  # "drafts", "draft_tokens", and under `d` the rounds that accepted more than `d` tokens


@dataclass
class Served(Reply):
    text: str = ""
    counts: Counts = field(default_factory=Counter)
    seconds: float = 0.0


class Endpoint:
    def __init__(self, url: str) -> None:
        self.client = Client(url)
        self.url = self.client.url
        try:
            model = self.client.json("/v1/models")["data"][0]
            self.engine, self.model = ENGINES[model["owned_by"]], model["id"]
        except (ValueError, LookupError, TypeError):
            raise DistillError(f"{self.url} does not answer like a vLLM, SGLang or llama.cpp server.") from None
        try:
            self._totals()
        except Unavailable as error:
            raise DistillError(f"{error} A llama-server shows its counters only with --metrics.") from None

    def drafting(self, family: str) -> dict[str, Any]:
        """The settings under which our decoder drafts as the server does."""
        chain = {"tree_nodes": 0, "confidence": 0.0}
        if self.engine == "vllm":  # it does not tell; an export's command asks for the drafter's own rule
            return chain
        sampled = self.engine == "sglang" and family == "dspark"
        return chain | ({"drafts": "sampled", "verification": "token"} if sampled else {"drafts": "argmax"})

    def measure(
        self, target: Target, prompts: Sequence[Prompt], sampler: Sampler, limit: int, seed: int, depth: int
    ) -> dict[str, Any]:
        """One request at a time, on the tokens that our decoder is given."""
        seeds = count(seed)

        def write(encoded: list[list[int]], most: int = limit) -> Iterator[Served]:
            for index, prompt in enumerate(encoded):
                reply = Served(index, prompt, min(most, target.position_limit - len(prompt)))
                try:
                    yield self._serve(reply, sampler, target.stop_tokens, next(seeds) % 2**31)
                except (ValueError, LookupError, TypeError) as error:
                    raise DistillError(f"The reply of {self.url} is not what {self.engine} sends: {error!r}") from None

        (first,) = write([encode(target, prompts[0])], min(limit, 32))  # it warms the server, and is not counted
        theirs, ours = ("".join(re.findall("[A-Za-z]", text)) for text in (first.text, target.text(first.tokens)))
        if SequenceMatcher(None, theirs, ours, autojunk=False).ratio() < 0.5 and len(first.text.split()) > 1:
            raise DistillError(f"{self.url} serves {self.model}, whose tokens are not those of {target.name}.")
        return self._figures(take_turns(write, target, prompts), depth)

    def _figures(self, replies: list[list[Served]], asked: int) -> dict[str, Any]:
        counts: list[Counts] = [sum((reply.counts for reply in turns), Counter()) for turns in replies]
        total: Counts = sum(counts, Counter())
        drafted = total["draft_tokens"] / (total["drafts"] or 1)
        depth = max([asked, *(1 + key for key in total if isinstance(key, int))])
        figures = summarise(
            [
                Counters(c["drafts"], [c[d] for d in range(depth)], sum(len(reply.tokens) for reply in turns))
                for c, turns in zip(counts, replies, strict=True)
            ]
        )
        notes = []
        if not total["drafts"]:
            notes.append("The server drafted nothing. Start it with the command that `distill export` printed.")
        elif abs(drafted - asked) > 0.5:
            notes.append(f"The server drafted {drafted:.1f} tokens a round and we {asked}: see --draft-tokens.")
        speed = figures["tokens"] / sum(reply.seconds for turns in replies for reply in turns)
        about = {"engine": self.engine, "model": self.model.rpartition("/")[2]}
        return figures | about | {"tokens_per_second": speed, "drafted_per_round": drafted, "notes": notes}

    def _serve(self, reply: Served, sampler: Sampler, stops: set[int], seed: int) -> Served:
        before, began = self._totals(), time.perf_counter()
        if self.engine == "sglang":  # only its own route tells the counts
            settings = {"max_new_tokens": reply.limit, "top_k": sampler.top_k or -1, "stop_token_ids": sorted(stops)}
            body = {"input_ids": reply.prompt, "sampling_params": asdict(sampler) | settings | {"sampling_seed": seed}}
            said = self.client.json("/generate", body)
            answer = Answer(said["output_ids"], said["text"], said["meta_info"]["finish_reason"]["type"])
        else:
            uncached = {"cache_prompt": False} if self.engine == "llama.cpp" else {}
            answer = self.client.complete(self.model, reply.prompt, reply.limit, sampler, stops, seed, **uncached)
        reply.seconds = time.perf_counter() - began
        if not answer.tokens:
            raise ValueError("no token ids")
        reply.tokens, reply.text, reply.finish_reason = answer.tokens, answer.text, answer.finish_reason
        reply.counts = counts = _own_counts(said["meta_info"]) if self.engine == "sglang" else self._totals() - before
        emitted = counts["drafts"] + sum(rounds for key, rounds in counts.items() if isinstance(key, int))
        overshoot = 2 * (1 + counts["draft_tokens"] / (counts["drafts"] or 1))  # of the last rounds, past the end
        if emitted > len(reply.tokens) + overshoot:
            raise DistillError(f"{self.url} is answering other requests, and counts them with ours. Measure it idle.")
        return reply

    def _totals(self) -> Counts:
        """What the server has counted since it started. SGLang counts in each reply."""
        totals: Counts = Counter()
        if self.engine != "sglang":
            for name, labels, value in SAMPLE.findall(self.client.request("/metrics").text):
                position = re.search(r'\bposition="(\d+)"', labels)
                totals[int(position[1]) if position else name] += round(float(value))
        if self.engine == "llama.cpp" and totals["drafts"] >= EXACT_BELOW:
            raise DistillError(f"{self.url} rounds its counters, now that they have passed a million. Restart it.")
        return totals


def _own_counts(meta: dict[str, Any]) -> Counts:
    """SGLang's, of one request. Entry `k` of its histogram is the rounds that accepted `k` tokens."""
    if not meta.get("spec_verify_ct"):
        return Counter()
    histogram = meta["spec_correct_drafts_histogram"]
    by_depth: dict[Any, int] = {d: sum(histogram[d + 1 :]) for d in range(len(histogram) - 1)}
    return Counter({"drafts": meta["spec_verify_ct"], "draft_tokens": meta["spec_num_proposed_drafts"], **by_depth})
