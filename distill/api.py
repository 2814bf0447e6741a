"""Decoding and evaluating with a drafter, from Python. The commands `complete` and `eval` are thin shells on this."""

import json
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from distill.console import say
from distill.decoding.loop import Decoder, Reply
from distill.decoding.tuning import tune
from distill.drafters.base import Drafter
from distill.drafters.ngram import Ngram
from distill.drafters.session import Proposer
from distill.errors import DistillError, nearest
from distill.evaluation.report import build_report
from distill.files import digest
from distill.formats.checkpoint import Stored, target_settings
from distill.recipe import validate
from distill.sampling import Chance
from distill.settings import DecodingSettings, EvalSettings, RequestSettings, SamplingSettings, Settings, TargetSettings
from distill.target.chat import Messages
from distill.target.loading import Target, load_target

FREE_DRAFTERS: dict[str, Proposer | None] = {"none": None, "ngram": Ngram()}
TREE_DEPTH = 7  # of a tree that is given only its size; unlikely branches end sooner


@dataclass(frozen=True)
class Completion:
    text: str
    token_ids: list[int]  # the new ones
    rounds: int  # target passes after the prefill
    accepted: int  # drafted tokens among the new ones
    finish_reason: str | None  # "stop" or "length"; None while it is streaming
    seconds: float  # prefill and decoding


@dataclass(frozen=True)
class Speculator:
    """A target with a drafter. Its text is distributed exactly as the target's alone."""

    name: str
    target: Target
    decoder: Decoder
    untold: str | None = None  # if nobody named a shape of draft: under what the fastest one is remembered
    _tuned: dict[int, Decoder] = field(default_factory=dict)

    def fastest(self, batch: int = 1) -> Decoder:
        """The decoder that `batch` prompts at once are given to."""
        if self.untold and batch not in self._tuned:
            self._tuned[batch] = tune(self.decoder, batch, self.untold)
        return self._tuned.get(batch, self.decoder)

    def stream(self, prompt: str | Messages, max_new_tokens: int = 192, seed: int = 0) -> Iterator[Completion]:
        """The completion so far, after each round. Its text only ever grows."""
        text = ""
        for reply, began in self._run([prompt], max_new_tokens, seed):
            so_far = self._completion(reply, began)
            # Some tokenizers garble a whole run of bytes while its last character is incomplete.
            text = so_far.text if reply.finish_reason else max(so_far.text, text, key=len)
            yield replace(so_far, text=text)

    def generate(self, prompt: str | Messages, max_new_tokens: int = 192, seed: int = 0) -> Completion:
        return self.generate_batch([prompt], max_new_tokens, seed)[0]

    def generate_batch(
        self, prompts: Sequence[str | Messages], max_new_tokens: int = 192, seed: int = 0
    ) -> list[Completion]:
        if isinstance(prompts, str) or not isinstance(prompts, Iterable):
            raise DistillError("`generate_batch` takes a list of prompts. For one prompt, call `generate`.")
        replies = self._run(prompts := list(prompts), max_new_tokens, seed)
        done = {reply.index: self._completion(reply, began) for reply, began in replies if reply.finish_reason}
        return [done[index] for index in range(len(prompts))]

    def evaluate(self, prompts: str | Path = "suite", seed: int = 0, **settings: Any) -> dict[str, Any]:
        """The contents of `report.json`. `settings` are the keys of a recipe's `eval` section."""
        checked = validate(EvalSettings, {"prompts": str(prompts), **settings})
        seed = validate(RequestSettings, {"seed": seed}).seed
        return build_report(self.name, self.decoder, self.target, checked, seed, tuned_as=self.untold)

    def _run(self, prompts: Sequence[str | Messages], limit: int, seed: int) -> Iterator[tuple[Reply, float]]:
        request = validate(RequestSettings, {"max_new_tokens": limit, "seed": seed})
        encoded = [self.target.chat.prompt(_chat(prompt)) for prompt in prompts]
        decoder = self.fastest(len(prompts)) if prompts else self.decoder
        began = time.perf_counter()
        for reply in decoder.stream(encoded, request.max_new_tokens, Chance(request.seed, self.target.device)):
            yield reply, began

    def _completion(self, reply: Reply, began: float) -> Completion:
        seconds, text = time.perf_counter() - began, self.target.text(reply.tokens)
        if not reply.finish_reason:
            text = text.rstrip("\ufffd")  # a character whose other bytes are still to come
        return Completion(
            text, list(reply.tokens), len(reply.accepted), sum(reply.accepted), reply.finish_reason, seconds
        )


def load(drafter: str | Path, target: str | Path | None = None, dtype: str = "auto", **settings: Any) -> Speculator:
    """`drafter` is a folder, a hub name, `ngram` or `none`.

    `settings` are the keys of a recipe's `target`, `sampling` and `decoding` sections. A drafter that we trained
    remembers them; otherwise the sampler comes from the target's generation config. Unless `settings` say how to draft,
    text is generated with the shape of draft that is fastest on this machine.
    """
    name, given = str(drafter), {key: value for key, value in settings.items() if value is not None}
    stored = None if name in FREE_DRAFTERS else Stored(name)
    notes = stored.notes if stored else {}
    asked, where, sampled = _by_section(given, DecodingSettings, TargetSettings, SamplingSettings)
    sampling = validate(SamplingSettings, notes.get("sampling", {}) | sampled)
    chain = {"tree_nodes": 0} if "drafts" in asked else {}
    decoding = validate(DecodingSettings, notes.get("decoding", {}) | chain | asked)

    named = {} if target is None else {"model": str(target)}
    model = load_target(validate(TargetSettings, target_settings(name, stored, where | named | {"dtype": dtype})))
    as_trained = notes and target is None and not (model.settings.quantize or "adapter" in where)
    if as_trained and notes.get("target_traits", {}).get("weights") != model.fingerprint:
        say(f"The weights of {model.name} have changed since this drafter was trained.")

    proposer, identity = stored.load(model) if stored else FREE_DRAFTERS[name], name
    if isinstance(proposer, Drafter):
        identity = f"{digest(len(proposer.head), [float(x.float().sum()) for x in proposer.learned().values()]):x}"
        proposer.freeze(model.dtype)
    if proposer and "draft_tokens" not in asked:
        depth = min(TREE_DEPTH, decoding.tree_nodes) if asked.get("tree_nodes") else decoding.draft_tokens
        decoding = decoding.model_copy(update={"draft_tokens": min(depth, proposer.max_depth)})
    decoder = Decoder(model, model.sampler(sampling), model.stop_tokens, proposer, decoding, EvalSettings().batch_size)
    told = asked.keys() - {"lookup"} or decoding.tree_nodes or decoding.confidence
    return Speculator(name, model, decoder, None if told else identity)


def _by_section(given: dict[str, Any], *sections: type[Settings]) -> list[dict[str, Any]]:
    known = [key for section in sections for key in section.model_fields]
    if unknown := [key for key in given if key not in known]:
        raise DistillError(f"Unknown key '{unknown[0]}'. {nearest(unknown[0], known)}")
    return [{key: given[key] for key in section.model_fields if key in given} for section in sections]


def _chat(prompt: Any) -> Messages:
    chat = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    whole = isinstance(chat, list) and chat and all(isinstance(m, dict) and "role" in m for m in chat)
    if not whole or not all(m.get("content") is not None or m.get("tool_calls") for m in chat):
        raise DistillError(f"A prompt is a string, or a list of messages with a role and content, not {prompt!r:.80}.")
    try:
        json.dumps(chat, ensure_ascii=False, default=str).encode()
    except UnicodeEncodeError:
        raise DistillError("The prompt is not valid UTF-8 text.") from None
    return chat
