"""The report: a drafter beside the free n-gram baseline, what it costs, and the verdict."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from importlib.metadata import version
from typing import Any

from distill import hardware, ranks
from distill.corpus.reader import Prompt
from distill.decoding.loop import Decoder
from distill.drafters.ngram import Ngram
from distill.evaluation import cost
from distill.evaluation.live import converse_on_all_ranks, figures, first_turns, measure
from distill.evaluation.samples import samples
from distill.evaluation.suites import load_suite
from distill.evaluation.tables import FORMAT
from distill.evaluation.verdict import verdict
from distill.files import digest
from distill.settings import EvalSettings
from distill.target.loading import Target


def versions() -> dict[str, str]:
    return {name: version(name) for name in ("draft-distill", "torch", "transformers", "accelerate")}


def build_report(name: str, decoder: Decoder, target: Target, settings: EvalSettings, seed: int) -> dict[str, Any]:
    """All processes call it, share the prompts, and get the same report. The first one does the timing."""
    prompts, limit = load_suite(settings), settings.max_new_tokens
    first_turns(target, prompts)  # a prompt that is too long is refused by all, not by one while the others wait
    decoder = replace(decoder, batch_size=settings.batch_size)
    lookup = replace(decoder, drafter=Ngram(), settings=cost.chain_of(decoder.settings, decoder.settings.draft_tokens))
    decoder = lookup if isinstance(decoder.drafter, Ngram) else decoder
    talks = converse_on_all_ranks(decoder, target, prompts, limit, seed)
    report = figures(talks, prompts, decoder.settings.draft_tokens)
    baseline = report if decoder is lookup else measure(lookup, target, prompts, limit, seed)
    if ranks.rank() == 0:
        replies = [reply for talk in talks for reply in talk]
        contenders = [(decoder, report), (lookup, baseline), *cost.chains(decoder, target, replies)]
        report, baseline, *chains = cost.at_batch_one(contenders, replies)
        report["ngram"] = baseline
        if decoder.drafter:
            report["cost"] = cost.costs(decoder, target, report, replies) | cost.by_length(chains)
        report |= conditions(name, decoder, target, settings, prompts, seed) | {"method": "live"}
        report |= {"verdict": verdict(report), "samples": samples(target, prompts, talks)}
    return ranks.gather(report)[0]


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
        "shape": decoder.settings.describe(),
        "suite": settings.prompts,
        "suite_digest": f"{digest([(prompt.messages, prompt.later_turns) for prompt in prompts]):x}",
        "max_new_tokens": settings.max_new_tokens,
        "seed": seed,
        "hardware": hardware.describe(target.device),
        "versions": versions(),
    }
