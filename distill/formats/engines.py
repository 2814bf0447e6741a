"""Refusing what an engine would not run, or would load and then draft badly with."""

from collections.abc import Iterator

from distill.errors import DistillError
from distill.formats.layout import Pairing, is_reduced, layout
from distill.formats.published import ON_TAPS

# Targets whose model in an engine's source hands out no inputs of its layers. One that is not listed may work.
IN_NONE = """bloom cohere cohere2 dbrx ernie4_5_moe exaone4 falcon falcon_h1 falcon_mamba gemma gemma2 gemma3n glm4 gpt2
    gptj granitemoehybrid jamba mamba mamba2 nemotron olmoe opt stablelm"""
ONLY_IN_VLLM = """afmoe arcee cohere2_moe cwm ernie4_5 glm gpt_bigcode gpt_neox granite granitemoe granitemoeshared
    hunyuan_v1_moe minicpm3 olmo olmo2 olmo3 phi seed_oss smollm3 starcoder2"""
ONLY_IN_SGLANG = "exaone_moe gemma3 glm4_moe longcat_flash qwen2_moe"  # and there only for EAGLE-3
UNTAPPED = {
    "vllm": f"{IN_NONE} {ONLY_IN_SGLANG} glm4_moe_lite lfm2 lfm2_moe mixtral",
    "sglang": f"{IN_NONE} {ONLY_IN_VLLM} hunyuan_v1_dense mixtral",
    "sglang eagle3": "deepseek_v4 kimi_linear laguna lfm2 lfm2_moe mimo_v2_flash nemotron_h",
    "sglang dflash": f"{ONLY_IN_SGLANG} apertus minimax_m2 qwen2 deepseek_v4 kimi_linear",
    "sglang dspark": f"{ONLY_IN_SGLANG} apertus minimax_m2 qwen2",
    "llama.cpp": f"""{IN_NONE} {ONLY_IN_VLLM} {ONLY_IN_SGLANG} apertus deepseek_v2 deepseek_v3 exaone glm4_moe_lite
        kimi_linear llama4 ministral3 phi3 phimoe qwen2""",
}
REDUCED = "{} cannot run {} on a reduced vocabulary. Train with `drafter.vocabulary=full`"


def check_engine(engine: str, family: str, reduced: bool) -> None:
    """What can be refused before any model is loaded."""
    if engine not in (methods := layout(family).methods):
        raise DistillError(f"There is no {engine} export for {family} drafters. Export to {' or '.join(methods)}.")
    if reduced and engine in layout(family).whole_vocabulary:
        raise DistillError(REDUCED.format(engine, family) + ".")


def refusal(engine: str, pairing: Pairing) -> str | None:
    """Why the engine would not run this drafter, with the remedies."""
    if not (reason := next(_misread(engine, pairing), None)):
        return None
    able = [other for other in layout(pairing.family).methods if not any(_misread(other, pairing))]
    return reason + (f", or export to {' or '.join(able)}." if able else ".")


def untapped(engine: str, family: str) -> list[str]:
    return f"{UNTAPPED.get(engine, '')} {UNTAPPED.get(f'{engine} {family}', '')}".split() if family in ON_TAPS else []


def _misread(engine: str, pairing: Pairing) -> Iterator[str]:
    if is_reduced(pairing.config) and engine in layout(pairing.family).whole_vocabulary:
        yield REDUCED.format(engine, pairing.family)
    yield from layout(pairing.family).misread(pairing, engine)
    if pairing.target_kind in untapped(engine, pairing.family):
        yield (
            f"{engine} cannot tap the layers of a {pairing.target_kind} target for {pairing.family}. "
            "Use `drafter.family=standalone`"
        )
