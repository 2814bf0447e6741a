"""The chain or tree that decodes fastest here, by measurement.

A few replies are decoded with one long chain, and followed with one large tree. Where the accepted tokens stood in the
draft tells what every smaller one would have accepted on the same text, so no shape owes its place to luck. Then all
are timed.
"""

import json
from dataclasses import asdict, replace
from itertools import cycle, islice

import torch

from distill import hardware
from distill.console import say
from distill.decoding.loop import Decoder, Reply
from distill.decoding.round import Rounds
from distill.decoding.timing import time_rounds
from distill.drafters.session import StepSession
from distill.files import Memo, bundled
from distill.sampling import Chance
from distill.settings import DecodingSettings
from distill.target.loading import Target

CHAINS = [(0, 1), (0, 2), (0, 3), (0, 5), (0, 7)]  # nodes and depth
TREES = [(3, 3), (5, 4), (7, 5), (11, 6), (15, 7), (31, 7)]
PROMPTS, REPLY_TOKENS, TIMED_ROUNDS = 6, 64, 8
PROMPT_TOKENS = 64
WIDEST_PASS = {"cpu": 96, "cuda": 1024}  # tokens of all rows; beyond, each costs more than a draft can gain


def tune(decoder: Decoder, batch: int = 1, name: str | None = None) -> Decoder:
    """For `batch` rows at once. It has no drafter if none pays.

    The choice is kept under the drafter's `name` and all else that it depends on, so that a seed gives the same text
    in the next process.
    """
    target, drafter = decoder.target, decoder.drafter
    if drafter is None or not isinstance(target, Target):
        return decoder
    batch = min(decoder.batch_size, 1 << (batch - 1).bit_length()) if target.tier == "batched" else 1
    conditions = (
        asdict(decoder.sampler),
        decoder.settings.model_dump(),
        target.precision,
        hardware.describe(target.device),
    )
    memo = Memo("shape", name, target.fingerprint, batch, *conditions)
    if not (name and (best := memo.get())):
        say("Measuring which drafts are fastest on this machine.")
        best = {"settings": (settings := _fastest(decoder, target, batch)) and settings.model_dump()}
        if name:
            memo.put(best)
    if not best["settings"]:
        return replace(decoder, drafter=None)
    return replace(decoder, settings=DecodingSettings(**best["settings"]))


def _fastest(decoder: Decoder, target: Target, batch: int) -> DecodingSettings | None:
    assert decoder.drafter
    prompts, deepest = _prompts(target), decoder.drafter.max_depth
    widest = max(2, WIDEST_PASS[target.device.type] // batch)
    chains, trees = (
        [
            decoder.settings.model_copy(update={"tree_nodes": n, "draft_tokens": min(d, deepest)})
            for n, d in ladder
            if (n or d) < widest
        ]
        for ladder in (CHAINS, TREES)
    )
    writer = replace(decoder, settings=chains[-1], batch_size=len(prompts))
    replies = writer.generate(prompts, REPLY_TOKENS, Chance(0, target.device))
    decoded = [path for reply in replies for path in reply.ranks]
    paths = dict.fromkeys(chains, decoded)
    if trees and target.tier == "batched" and isinstance(decoder.drafter.session(1, 1), StepSession):
        paths |= dict.fromkeys(trees, _follow(replace(decoder, settings=trees[-1]), replies))
    decoders = [replace(decoder, drafter=None), *(replace(decoder, settings=shape) for shape in paths)]
    contexts = [reply.prompt + reply.tokens for reply in replies]
    plain, *times = time_rounds(decoders, [list(islice(cycle(contexts), batch))], TIMED_ROUNDS)
    speeds: dict[DecodingSettings | None, float] = {None: 1 / plain.mean()}
    for (shape, found), taken in zip(paths.items(), times, strict=True):
        kept = sum(rank <= (shape.tree_nodes or rank) for path in found for rank in path[: shape.draft_tokens])
        speeds[shape] = (1 + kept / max(1, len(found))) / taken.mean()
    return max(speeds, key=speeds.__getitem__)


@torch.no_grad()
def _follow(decoder: Decoder, replies: list[Reply]) -> list[list[int]]:
    """The places of the tokens that each round's tree would have had accepted, had it met these replies."""
    target, drafter, chance = decoder.target, decoder.drafter, Chance(0, decoder.target.device)
    assert drafter
    paths = []
    for reply in replies:
        text, row = reply.prompt + reply.tokens, slice(0, 1)
        tokens = torch.tensor([text], device=target.device)
        taps = target.states(tokens, drafter.taps).taps
        session = Rounds(target, decoder.sampler, drafter, decoder.settings, (), 1, len(text), chance).session
        seen, anchor = 0, len(reply.prompt)
        while session and anchor < len(text) - 1:
            session.observe(row, tokens[:, seen : anchor + 1], taps[:, seen:anchor], tokens.new_tensor([anchor - seen]))
            draft, path = session.propose(row, decoder.settings.draft_tokens, None, chance), [0]
            assert draft.parents is not None
            nodes = zip(draft.parents[0].tolist(), draft.tokens[0, : draft.counts[0]].tolist(), strict=False)
            for rank, (parent, token) in enumerate(nodes, 1):
                if parent == path[-1] and [token] == text[anchor + len(path) :][:1]:
                    path.append(rank)
            paths.append(path[1:])
            seen, anchor = anchor, anchor + len(path)
    return paths


def _prompts(target: Target) -> list[list[int]]:
    """Some of the seeds that training corpora grow from, so never evaluation prompts."""
    lines = (bundled("data") / "seed-prompts.jsonl").read_text(encoding="utf-8").splitlines()
    asked = (json.loads(line)["prompt"] for line in lines[:: len(lines) // PROMPTS])
    keep = min(PROMPT_TOKENS, target.position_limit // 2)
    return [target.chat.prompt([{"role": "user", "content": text}])[-keep:] for text in asked]
