"""The report: a drafter beside the free n-gram baseline."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from importlib.metadata import version
from typing import Any

from distill import hardware
from distill.corpus.reader import Prompt
from distill.decoding.loop import Decoder
from distill.drafters.ngram import Ngram
from distill.evaluation.live import first_turns, load_suite, measure, round_seconds
from distill.evaluation.tables import FORMAT
from distill.files import digest
from distill.settings import EvalSettings
from distill.target.loading import Target


def versions() -> dict[str, str]:
    return {name: version(name) for name in ("draft-distill", "torch", "transformers", "accelerate")}


def build_report(name: str, decoder: Decoder, target: Target, settings: EvalSettings, seed: int) -> dict[str, Any]:
    prompts = load_suite(settings)
    decoder = replace(decoder, batch_size=settings.batch_size)
    lookup = replace(decoder, drafter=Ngram())
    result = measure(decoder, target, prompts, settings.max_new_tokens, seed)
    same = isinstance(decoder.drafter, Ngram)
    baseline = dict(result) if same else measure(lookup, target, prompts, settings.max_new_tokens, seed)
    plain, *rounds = round_seconds([replace(decoder, drafter=None), decoder, lookup], first_turns(target, prompts))
    for figures, seconds in zip((result, baseline), rounds, strict=True):
        figures |= {"round_seconds": seconds, "speedup": figures["accepted_length"] * plain / seconds}
    if decoder.drafter is None:  # plain decoding is its own reference
        result |= {"round_seconds": plain, "speedup": 1.0}
    measured = {"ngram": baseline, "plain_step_seconds": plain}
    return result | measured | conditions(name, decoder, target, settings, prompts, seed) | {"method": "live"}


def conditions(
    name: str, decoder: Decoder, target: Target, settings: EvalSettings, prompts: Sequence[Prompt], seed: int
) -> dict[str, Any]:
    """Under which the figures hold."""
    return {
        "format": FORMAT,
        "drafter": name,
        "target": target.name,
        "dtype": str(target.dtype).removeprefix("torch."),
        "sampling": asdict(decoder.sampler),
        **decoder.settings.model_dump(),
        "suite": settings.prompts,
        "suite_digest": f"{digest([(prompt.messages, prompt.later_turns) for prompt in prompts]):x}",
        "max_new_tokens": settings.max_new_tokens,
        "seed": seed,
        "hardware": hardware.describe(target.device),
        "versions": versions(),
    }
