"""How long a round takes. Decoders take turns round by round, so that a busy machine slows all alike."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch

from distill.decoding.graphs import BURST, Graphs
from distill.decoding.loop import Decoder
from distill.sampling import Chance

WARM_TURNS = 2  # untimed, after the prefill: they build kernels and graphs
STALL = 5  # a turn of more than this many median ones was spent on something else, and counts as one


def time_rounds(decoders: Sequence[Decoder], batches: Sequence[list[list[int]]], turns: int) -> list[np.ndarray]:
    """Each decoder's seconds per round, in each of `turns` turns after each batch of contexts."""
    taken: list[tuple[float, ...]] = []
    for rows in batches:  # a short context window ends some streams sooner
        taken += zip(*(_turns(decoder, rows, turns) for decoder in decoders), strict=False)
    median = np.median(taken, 0)
    return list(np.where(np.array(taken) > STALL * median, median, taken).T)


def drafting_share(decoder: Decoder, rows: list[list[int]], turns: int) -> float:
    """Of a round's time. It has a pass of its own, because reading the clock in mid-round stalls a GPU."""
    clock: dict[str, float] = {}
    for _ in _turns(decoder, rows, turns, clock):
        pass
    return clock["draft"] / (clock["draft"] + clock["verify"])


def _turns(decoder: Decoder, rows: list[list[int]], turns: int, clock: dict | None = None) -> Iterator[float]:
    """Each time that it is asked, decodes a round of all rows, or a GPU's burst of them. Yields seconds per round."""
    target, most = decoder.target, decoder.settings.draft_tokens + 1
    burst = BURST if Graphs.suit(target) else 1
    limit = min(2 + (WARM_TURNS + turns) * burst * most, target.position_limit // 2)  # so that no row finishes
    warm = min(WARM_TURNS, limit // (2 * burst * most))
    endless = replace(decoder, stop_tokens=set(), batch_size=len(rows))
    contexts = [row[limit - target.position_limit :] for row in rows]
    stream, done, began = endless.stream(contexts, limit, Chance(0, target.device), clock), [-1] * len(rows), 0.0
    for turn in range(warm, warm + turns + 1):
        for reply in stream:
            done[reply.index] = len(reply.accepted)
            if min(done) >= turn * burst or reply.finish_reason:
                break
        if target.device.type == "cuda":
            torch.cuda.synchronize(target.device)  # or its queued work would count for the next decoder
        if turn > warm:
            yield (time.perf_counter() - began) / (done[reply.index] - (turn - 1) * burst)
        elif clock:
            clock.clear()
        if reply.finish_reason:
            return
        began = time.perf_counter()
