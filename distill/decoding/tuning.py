"""The chain or tree that decodes fastest here, by measurement.

One long chain and one large tree are decoded. Where their accepted tokens stood in the draft tells what every smaller
draft would have accepted on the same text, so the shapes are compared without the noise of separate samples. Then all
are timed.
"""

import json
from dataclasses import asdict, replace
from itertools import cycle, islice

from distill import hardware
from distill.console import say
from distill.decoding.loop import Decoder
from distill.decoding.timing import time_rounds
from distill.drafters.session import StepSession
from distill.files import Memo, bundled
from distill.sampling import Chance
from distill.settings import DecodingSettings
from distill.target.loading import Target

CHAINS = [(0, 1), (0, 2), (0, 3), (0, 5), (0, 7)]  # nodes and depth
TREES = [(3, 2), (7, 3), (11, 4), (15, 4), (15, 7), (31, 7)]
PROMPTS, ROUNDS, TIMED_ROUNDS = 6, 16, 8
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
    grows = target.tier == "batched" and isinstance(decoder.drafter.session(1, 1), StepSession)
    widest = max(2, WIDEST_PASS[target.device.type] // batch)
    lengths: dict[DecodingSettings, float] = {}
    for ladder in (CHAINS, TREES) if grows else (CHAINS,):
        fitting = [(nodes, min(depth, deepest)) for nodes, depth in ladder if (nodes or depth) < widest]
        shapes = [decoder.settings.model_copy(update={"tree_nodes": n, "draft_tokens": d}) for n, d in fitting]
        paths = _paths(replace(decoder, settings=shapes[-1]), prompts) if shapes else []
        for shape in shapes:
            kept = sum(rank <= (shape.tree_nodes or rank) for path in paths for rank in path[: shape.draft_tokens])
            lengths[shape] = 1 + kept / len(paths)
    decoders = [replace(decoder, drafter=None), *(replace(decoder, settings=shape) for shape in lengths)]
    times = time_rounds(decoders, [list(islice(cycle(prompts), batch))], TIMED_ROUNDS)
    speeds = {
        shape: length / taken.mean()
        for (shape, length), taken in zip([(None, 1), *lengths.items()], times, strict=True)
    }
    return max(speeds, key=speeds.__getitem__)


def _paths(decoder: Decoder, prompts: list[list[int]]) -> list[list[int]]:
    """The places of the accepted tokens, in the first rounds of each reply."""
    paths: list[list[int]] = []
    limit = ROUNDS * (decoder.settings.draft_tokens + 1)
    for reply in replace(decoder, batch_size=len(prompts)).stream(prompts, limit, Chance(0, decoder.target.device)):
        paths += reply.ranks[-1:]
        if len(paths) >= ROUNDS * len(prompts):
            break
    return paths or [[]]


def _prompts(target: Target) -> list[list[int]]:
    """Some of the seeds that training corpora grow from, so never evaluation prompts."""
    lines = (bundled("data") / "seed-prompts.jsonl").read_text(encoding="utf-8").splitlines()
    asked = (json.loads(line)["prompt"] for line in lines[:: len(lines) // PROMPTS])
    keep = min(PROMPT_TOKENS, target.position_limit // 2)
    return [target.chat.prompt([{"role": "user", "content": text}])[-keep:] for text in asked]
