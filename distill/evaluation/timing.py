"""How long a round takes. Decoders take turns round by round, so that a busy machine slows all alike."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from distill.decoding.loop import Decoder
from distill.evaluation.counters import interval, resampled, resampled_sums
from distill.sampling import Chance

WARM_ROUNDS = 3  # untimed, after the prefill: they build kernels and graphs
STALL = 4  # a round counts as at most this many median ones: beyond, the machine was doing something else


def time_rounds(decoders: Sequence[Decoder], batches: Sequence[list[list[int]]], rounds: int) -> list[np.ndarray]:
    """Each decoder's seconds for every one of `rounds` rounds after each batch of contexts, with all rows in use."""
    turns: list[tuple[float, ...]] = []
    for rows in batches:
        # Not strict: a short context window ends some sooner.
        turns += zip(*(_rounds(decoder, rows, rounds) for decoder in decoders), strict=False)
    return [np.minimum(times, STALL * np.median(times)) for times in np.transpose(turns)]


def speed(figures: dict[str, Any], own: np.ndarray, plain: np.ndarray) -> dict[str, Any]:
    """The speed-up of a decoder with these `figures`. Its interval resamples both the prompts and the timed rounds."""
    return {
        "round_seconds": float(own.mean()),
        "break_even_accepted_length": float(own.mean() / plain.mean()),
        "speedup": figures["accepted_length"] * float(plain.mean() / own.mean()),
        "speedup_ci": interval(resampled_speed(figures, own) / resampled_speed(None, plain)),
    }


def resampled_speed(figures: dict[str, Any] | None, times: np.ndarray) -> np.ndarray:
    """In proportion to tokens per second. Every decoder gets the same draws, so what they share cancels in a ratio."""
    return (resampled(figures["by_prompt"]) if figures else 1) / resampled_sums(times[:, None].tolist(), seed=1)[:, 0]


def drafting_share(decoder: Decoder, rows: list[list[int]], rounds: int) -> float | None:
    """Of a round's time. It has a pass of its own, because reading the clock in mid-round stalls a GPU."""
    return None


def _rounds(decoder: Decoder, rows: list[list[int]], rounds: int) -> Iterator[float]:
    """Decodes one more round of all rows each time that it is asked, and yields the seconds."""
    device, positions = decoder.target.device, decoder.target.position_limit
    most = decoder.settings.draft_tokens + 1
    limit = min(2 + (WARM_ROUNDS + rounds) * most, positions // 2)  # no row finishes
    warm = min(WARM_ROUNDS, limit // most // 4)
    endless = replace(decoder, stop_tokens=set(), batch_size=len(rows))
    stream = endless.stream([row[limit - positions :] for row in rows], limit, Chance(0, device))
    done, began = [-1] * len(rows), 0.0
    for wanted in range(warm, warm + rounds + 1):
        for reply in stream:
            done[reply.index] = len(reply.accepted)
            if min(done) >= wanted or reply.finish_reason:
                break
        if device.type == "cuda":
            torch.cuda.synchronize(device)  # or its queued work would count for the next decoder
        if wanted > warm:
            yield time.perf_counter() - began
        if reply.finish_reason:
            return
        began = time.perf_counter()
