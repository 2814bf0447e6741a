"""The chain or tree that decodes fastest here, by measurement.

One long chain and one large tree are decoded. Where their accepted tokens stood in the draft tells what every smaller
draft would have accepted on the same text, so the shapes are compared without the noise of separate samples. Then each
is timed, from small to large, for as long as that pays.
"""

import json
import time
from collections.abc import Sequence
from dataclasses import asdict, replace
from itertools import cycle, islice

from distill import hardware
from distill.console import say
from distill.decoding.graphs import BURST, Graphs
from distill.decoding.loop import Decoder
from distill.drafters.session import StepSession
from distill.files import Memo, bundled
from distill.sampling import Chance
from distill.settings import DecodingSettings
from distill.target.loading import Target

CHAINS = [(0, 1), (0, 2), (0, 3), (0, 5), (0, 7)]  # nodes and depth
TREES = [(3, 2), (7, 3), (11, 4), (15, 4), (15, 7), (31, 7), (63, 8)]
PROMPTS, ROUNDS, TIMED_ROUNDS = 6, 16, 8
PROMPT_TOKENS = 64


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


def round_seconds(decoder: Decoder, prompts: Sequence[list[int]], rounds: int = TIMED_ROUNDS) -> float:
    """The mean time of a round with all the prompts in one batch, once it is warm."""
    target, warm = decoder.target, 2 * BURST if Graphs.suit(decoder.target) else 2
    longest = (warm + rounds + 1) * (decoder.settings.draft_tokens + 1)  # no reply ends early
    prompts = [prompt[-max(1, target.position_limit - longest) :] for prompt in prompts]
    moments = []
    for reply in replace(decoder, stop_tokens=set(), batch_size=len(prompts)).stream(
        prompts, longest, Chance(0, target.device)
    ):
        if reply.index == 0:
            moments.append(time.perf_counter())
            if len(moments) > warm + rounds:
                break
    timed = moments[min(warm, len(moments) - 2) :]
    return (timed[-1] - timed[0]) / (len(timed) - 1)


def _fastest(decoder: Decoder, target: Target, batch: int) -> DecodingSettings | None:
    assert decoder.drafter
    prompts = _prompts(target)
    timed = list(islice(cycle(prompts), batch))
    speeds: dict[DecodingSettings | None, float] = {None: 1 / round_seconds(replace(decoder, drafter=None), timed)}
    grows = target.tier == "batched" and isinstance(decoder.drafter.session(1, 1), StepSession)
    for ladder in (CHAINS, TREES) if grows else (CHAINS,):
        shapes = dict.fromkeys(
            decoder.settings.model_copy(
                update={"tree_nodes": nodes, "draft_tokens": min(depth, decoder.drafter.max_depth)}
            )
            for nodes, depth in ladder
            if nodes < 32 or target.device.type == "cuda"
        )
        paths, climb = _paths(replace(decoder, settings=list(shapes)[-1]), prompts), []
        for shape in shapes:
            kept = sum(rank <= (shape.tree_nodes or rank) for path in paths for rank in path[: shape.draft_tokens])
            speeds[shape] = (1 + kept / len(paths)) / round_seconds(replace(decoder, settings=shape), timed)
            climb.append(speeds[shape])
            if climb[-1] < 0.85 * max(climb):
                break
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
