"""Refusing what an engine would not run, or would load and then draft badly with."""

from collections.abc import Iterator

from distill.errors import DistillError
from distill.formats.layout import Pairing, is_reduced, layout

LLAMA_CPP_TAPS = {  # targets whose graph there hands out the inputs of its layers
    *("llama", "mistral", "mixtral", "qwen3", "qwen3_moe", "qwen3_next", "qwen3_5", "qwen3_5_moe", "qwen4_exp"),
    *("gemma4", "gpt_oss", "deepseek_v4", "hunyuan_v1_dense", "lfm2", "mimo_v2_flash", "minimax", "minimax_m2"),
    *("muse_glimmer", "nemotron_h"),
}
REDUCED = "{} cannot run {} on a reduced vocabulary. Train with `drafter.vocabulary=full`"


def check_engine(engine: str, family: str, reduced: bool) -> None:
    """What can be refused before any model is loaded."""
    if engine not in (methods := layout(family).methods):
        raise DistillError(f"There is no {engine} export for {family} drafters. Export to {' or '.join(methods)}.")
    if reduced and engine in layout(family).whole_vocabulary:
        raise DistillError(REDUCED.format(engine, family) + ".")


def check_pairing(engine: str, pairing: Pairing) -> None:
    if reason := next(_misread(engine, pairing), None):
        able = [other for other in layout(pairing.family).methods if not any(_misread(other, pairing))]
        raise DistillError(reason + (f", or export to {' or '.join(able)}." if able else "."))


def _misread(engine: str, pairing: Pairing) -> Iterator[str]:
    if is_reduced(pairing.config) and engine in layout(pairing.family).whole_vocabulary:
        yield REDUCED.format(engine, pairing.family)
    yield from layout(pairing.family).misread(pairing, engine)
    if engine == "llama.cpp" and pairing.taps and pairing.target_kind not in LLAMA_CPP_TAPS:
        yield f"llama.cpp cannot tap the layers of a {pairing.target_kind} target. Use `drafter.family=standalone`"
