"""Accepted length and speed on a running server, from its own counters."""

import re
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from difflib import SequenceMatcher
from typing import TYPE_CHECKING, Any

from distill.console import progress
from distill.corpus.client import Client, Unavailable
from distill.errors import DistillError
from distill.evaluation.counters import Counters, summarise

if TYPE_CHECKING:
    from distill.corpus.reader import Prompt
    from distill.sampling import Sampler
    from distill.target.loading import Target

ENGINES = {"vllm": "vllm", "sglang": "sglang", "llamacpp": "llama.cpp"}  # by what `/v1/models` calls the owner
SAMPLE = re.compile(r"^\w+:spec_decode_num_(\w+)_total(?:\{(.*)\})? (\S+)", re.MULTILINE)
EXACT_BELOW = 1e6  # llama.cpp prints its counters with six digits
Counts = Counter[str | int]  # "drafts", "draft_tokens", and under `d` the rounds that accepted more than `d` tokens


@dataclass(frozen=True)
class Served:
    tokens: list[int]
    text: str
    counts: Counts
    seconds: float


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

    def measure(
        self, target: "Target", prompts: Sequence["Prompt"], sampler: "Sampler", limit: int, seed: int, depth: int
    ) -> dict[str, Any]:
        """One request at a time, on the tokens that our decoder is given. Later turns follow the server's replies."""
        from distill.corpus.prompts import encode

        def ask(tokens: list[int], most: int, seed: int) -> Served:
            try:
                return self._generate(tokens, min(most, target.position_limit - len(tokens)), sampler, seed, target)
            except (ValueError, LookupError, TypeError) as error:
                raise DistillError(f"The reply of {self.url} is not what {self.engine} sends: {error!r}") from None

        first = ask(encode(target, prompts[0]), min(limit, 32), seed)  # it warms the server, and is not counted
        theirs, ours = ("".join(re.findall("[A-Za-z]", text)) for text in (first.text, target.text(first.tokens)))
        if SequenceMatcher(None, theirs, ours, autojunk=False).ratio() < 0.5 and len(first.text.split()) > 1:
            raise DistillError(f"{self.url} serves {self.model}, whose tokens are not those of {target.name}.")
        replies: list[list[Served]] = []
        with progress(f"Asking {self.engine}") as update:
            for prompt in prompts:
                replies.append([])
                while len(tokens := encode(target, prompt)) < target.position_limit:
                    replies[-1].append(ask(tokens, limit, seed + sum(map(len, replies))))
                    if not prompt.later_turns:
                        break
                    said = {"role": "assistant", "content": target.text(replies[-1][-1].tokens)}
                    messages = [*prompt.messages, said, {"role": "user", "content": prompt.later_turns[0]}]
                    prompt = replace(prompt, messages=messages, later_turns=prompt.later_turns[1:])
                update(len(replies) / len(prompts), f"{len(replies)} of {len(prompts)} prompts")
        return self._figures(replies, depth)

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
        about = {"engine": self.engine, "url": self.url, "model": self.model.rpartition("/")[2]}
        return figures | about | {"tokens_per_second": speed, "drafted_per_round": drafted, "notes": notes}

    def _generate(self, prompt: list[int], limit: int, sampler: "Sampler", seed: int, target: "Target") -> Served:
        """Every setting is sent, since each server has defaults of its own."""
        settings, stops, seed = asdict(sampler), sorted(target.stop_tokens), seed % 2**31
        before, began = self._totals(), time.perf_counter()
        if self.engine == "llama.cpp":
            settings |= {"repeat_penalty": settings.pop("repetition_penalty"), "repeat_last_n": len(prompt) + limit}
            settings["samplers"] = ["penalties", "temperature", "top_k", "top_p", "min_p"]  # in our order
            body = {"prompt": prompt, "n_predict": limit, "seed": seed, "cache_prompt": False, "return_tokens": True}
            reply = self.client.json("/completion", body | settings)
            tokens, text = reply["tokens"], reply["content"]
        elif self.engine == "vllm":
            body = {"model": self.model, "prompt": prompt, "max_tokens": limit, "seed": seed, "return_token_ids": True}
            reply = self.client.json("/v1/completions", body | settings | {"stop_token_ids": stops})["choices"][0]
            tokens, text = reply["token_ids"], reply["text"]
        else:
            settings |= {"max_new_tokens": limit, "top_k": sampler.top_k or -1, "stop_token_ids": stops}
            body = {"input_ids": prompt, "sampling_params": settings | {"sampling_seed": seed}}
            reply = self.client.json("/generate", body)
            tokens, text = reply["output_ids"], reply["text"]
        seconds = time.perf_counter() - began
        counts = _own_counts(reply["meta_info"]) if self.engine == "sglang" else self._totals() - before
        emitted = counts["drafts"] + sum(count for key, count in counts.items() if isinstance(key, int))
        if emitted > len(tokens) + 2 * (1 + counts["draft_tokens"] / (counts["drafts"] or 1)):  # rounds may overshoot
            raise DistillError(f"{self.url} is answering other requests, and counts them with ours. Measure it idle.")
        return Served(tokens, text, counts, seconds)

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
