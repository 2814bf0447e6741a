"""The report: a drafter beside the free n-gram baseline, what it costs, and the verdict."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from importlib.metadata import version

from distill import hardware, ranks
from distill.corpus.reader import Prompt
from distill.decoding.loop import Decoder
from distill.decoding.tuning import tune
from distill.drafters.ngram import Ngram
from distill.evaluation.cost import Bench, Contender, chain_of
from distill.evaluation.counters import Counters, summarise
from distill.evaluation.live import converse, converse_on_all_ranks, figures, first_turns, measure
from distill.evaluation.page import FORMAT, unplaced
from distill.evaluation.samples import bundled_samples, may_quote, samples
from distill.evaluation.suites import load_suite, some
from distill.evaluation.tables import Figures
from distill.evaluation.verdict import verdict
from distill.files import digest
from distill.settings import EvalSettings
from distill.target.loading import Target

TUNED_PROMPTS = 12


def versions() -> dict[str, str]:
    return {name: version(name) for name in ("draft-distill", "torch", "transformers", "accelerate")}


def build_report(
    name: str, decoder: Decoder, target: Target, settings: EvalSettings, seed: int, tuned_as: str | None = None
) -> Figures:
    """All processes call it, share the prompts, and get the same report. The first one does the timing.

    `tuned_as` is the name under which `tune` remembers this drafter's fastest shape.
    """
    prompts, limit = load_suite(settings), settings.max_new_tokens
    first_turns(target, prompts)  # a prompt that is too long is refused by all, not by one while the others wait
    decoder = replace(decoder, batch_size=settings.batch_size)
    lookup = replace(decoder, drafter=Ngram(), settings=chain_of(decoder.settings, decoder.settings.draft_tokens))
    decoder = lookup if isinstance(decoder.drafter, Ngram) else decoder
    talks = converse_on_all_ranks(decoder, target, prompts, limit, seed)
    own = figures(talks, prompts, decoder.settings.draft_tokens)
    baseline = own if decoder is lookup else measure(lookup, target, prompts, limit, seed)

    def tuned() -> Contender:
        fastest = tune(decoder, 1, tuned_as)
        shape = {"shape": fastest.settings.describe() if fastest.drafter else "plain decoding"}
        if fastest == decoder or not fastest.drafter:
            return fastest, (own if fastest == decoder else summarise([Counters(1, [], 1)])) | shape
        few = some(prompts, max(TUNED_PROMPTS, len(prompts) // 4))  # a tree is slow in a batch
        return fastest, figures(converse(fastest, target, few, limit, seed), few, fastest.settings.draft_tokens) | shape

    def complete() -> Figures:
        bench = Bench(decoder, target, [reply for talk in talks for reply in talk])
        report, ngram, fastest, *chains = bench.at_batch_one(
            (decoder, own), (lookup, baseline), tuned(), *bench.chains()
        )
        report |= conditions(name, decoder, target, settings, prompts, seed) | {"method": "live", "ngram": ngram}
        if decoder.drafter:
            kept = fastest if fastest["acceptance_by_depth"] else {key: fastest[key] for key in ("shape", "speedup")}
            report |= {"tuned": kept, "cost": bench.costs(report, chains)}
        quoted = may_quote(target, settings)
        shown = samples(target, prompts, talks) if quoted else bundled_samples(decoder, target, limit, seed)
        return report | {"verdict": verdict(report), "samples": shown, "samples_are_measured": quoted}

    return ranks.first(complete)


def conditions(
    name: str, decoder: Decoder, target: Target, settings: EvalSettings, prompts: Sequence[Prompt], seed: int
) -> Figures:
    """Under which the figures hold."""
    return {
        "format": FORMAT,
        "drafter": unplaced(name),
        "target": unplaced(target.name),
        "target_weights": target.fingerprint,
        "dtype": str(target.dtype).removeprefix("torch."),
        "precision": target.precision,
        "sampling": asdict(decoder.sampler),
        **decoder.settings.model_dump(),
        "shape": decoder.settings.describe(),
        "suite": unplaced(settings.prompts),
        "suite_digest": f"{digest([(p.messages, p.later_turns, *p.tools) for p in prompts]):x}",
        "chat_digest": f"{digest(target.chat.system, target.chat.arguments):x}",
        "max_new_tokens": settings.max_new_tokens,
        "seed": seed,
        "hardware": hardware.describe(target.device),
        "versions": versions(),
    }
