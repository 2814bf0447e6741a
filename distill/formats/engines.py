"""What each engine runs, and what it would misread."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from distill.errors import DistillError
from distill.formats import gguf
from distill.target.loading import Target

METHODS = {  # what each engine calls the families that it runs
    "vllm": {"eagle3": "eagle3", "dflash": "dflash", "dspark": "dspark", "mtp": "mtp", "standalone": "draft_model"},
    "sglang": {"eagle3": "EAGLE3", "dflash": "DFLASH", "dspark": "DSPARK", "mtp": "NEXTN", "standalone": "STANDALONE"},
    "llama.cpp": {
        "eagle3": "draft-eagle3",
        "dflash": "draft-dflash",
        "dspark": "draft-dspark",
        "standalone": "draft-simple",
    },
    "transformers": {"dflash": "dflash", "mtp": "use_mtp", "standalone": "assistant_model"},
}
BLOCK_FAMILIES = ("dflash", "dspark")
FIRST_TAP_MUST_BE_2 = ("deepseek_v2", "deepseek_v3", "glm4_moe_lite")  # in SGLang
LLAMA_CPP_TAPS = {  # targets whose graph there hands out the inputs of its layers
    *("llama", "mistral", "mixtral", "qwen3", "qwen3_moe", "qwen3_next", "qwen3_5", "qwen3_5_moe", "qwen4_exp"),
    *("gemma4", "gpt_oss", "deepseek_v4", "hunyuan_v1_dense", "lfm2", "mimo_v2_flash", "minimax", "minimax_m2"),
    *("muse_glimmer", "nemotron_h"),
}
PORTABLE = "Train one without `drafter.init`"


def check_engine(engine: str, family: str, reduced: bool) -> None:
    """What can be refused before any model is loaded."""
    if family not in METHODS[engine]:
        others = " or ".join(name for name, methods in METHODS.items() if family in methods)
        raise DistillError(f"There is no {engine} export for {family} drafters. Export to {others}.")
    if reason := next(_misread_vocabulary(engine, family, reduced), None):
        raise DistillError(f"{reason}.")


def _misread_vocabulary(engine: str, family: str, reduced: bool) -> Iterator[str]:
    if reduced and family in BLOCK_FAMILIES and engine in ("sglang", "transformers"):
        yield f"{engine} cannot run {family} on a reduced vocabulary. Train with `drafter.vocabulary=full`"


@dataclass(frozen=True)
class Pairing:
    """A drafter with its target. `config` and `tensors` are its checkpoint's; a new drafter needs to state neither."""

    family: str
    taps: Sequence[int]
    config: dict[str, Any]
    target: Target
    tensors: Collection[str] = ()

    def check(self, engine: str) -> None:
        """Refuses what an engine would load, and then draft badly with."""
        check_engine(engine, self.family, reduced=False)
        if reason := next(self._misread(engine), None):
            able = [name for name in METHODS if self.family in METHODS[name] and not any(self._misread(name))]
            raise DistillError(reason + (f", or export to {' or '.join(able)}." if able else "."))

    def _misread(self, engine: str) -> Iterator[str]:
        family, target, has = self.family, self.target, self.config.get
        reduced = has("draft_vocab_size") not in (None, has("vocab_size"))
        yield from _misread_vocabulary(engine, family, reduced)
        for feature, present in self._lacking(engine, reduced).items():
            if present:
                yield f"{engine} would misread this {family} drafter, which has {feature}. {PORTABLE}"
        kind = target.config.model_type.removesuffix("_text")
        if family in BLOCK_FAMILIES and engine in ("sglang", "transformers") and target.traits()["scales_embedding"]:
            yield f"{engine} would give {family} this target's embeddings scaled. Use another `drafter.family`"
        if family in BLOCK_FAMILIES and engine == "transformers" and target.head.bias is not None:
            yield f"{engine} would add this target's output bias to {family}'s logits. Use `drafter.family=standalone`"
        if engine == "sglang" and family == "eagle3" and kind in FIRST_TAP_MUST_BE_2 and self.taps[0] != 2:
            yield "On this target sglang reads the taps right only if the first is 2. Begin `drafter.taps` with 2"
        if engine == "transformers" and family == "mtp" and not getattr(target.config, "num_mtp_layers", None):
            yield f"transformers does not draft with the MTP layer of a {kind} target. Use `drafter.family=dflash`"
        if engine == "llama.cpp" and self.taps and kind not in LLAMA_CPP_TAPS:
            yield f"llama.cpp cannot tap the layers of a {kind} target. Use `drafter.family=standalone`"
        if engine == "llama.cpp" and not self.taps and (obstacle := gguf.obstacle(self.config, target.tokenizer)):
            yield (
                f"We cannot write this drafter as GGUF: {obstacle}. Leave llama.cpp out of `export.to` and give the "
                "drafter's folder to llama.cpp's convert_hf_to_gguf.py"
            )

    def _lacking(self, engine: str, reduced: bool) -> dict[str, Any]:
        """The features of published drafters that this engine has not, each with whether this drafter has it."""
        has = self.config.get
        kinds = set(has("layer_types") or ())
        windowed = {"a sliding window": "sliding_attention" in kinds}
        width = self.target.head.weight.shape[1]
        own = {"an embedding of its own": "embed_tokens.weight" in self.tensors and has("hidden_size") == width}
        biased = {"attention biases": has("attention_bias")}
        normed = {"norms on queries and keys": has("model_type") == "qwen3"}
        shared = own | {"a head of its own": "lm_head.weight" in self.tensors and not reduced}
        match engine, "block" if self.family in BLOCK_FAMILIES else self.family:
            case "sglang", "block":
                return shared | {"no Markov head": has("markov_rank") == 0}
            case "transformers", "block":
                return shared | biased | windowed
            case "llama.cpp", "block":
                return biased | {"both causal and bidirectional layers": has("is_causal") is None and len(kinds) > 1}
            case "sglang", "eagle3":
                variants = {"`norm_before_residual`": has("norm_before_residual"), "one tap": len(self.taps) == 1}
                return variants | own | biased | normed | windowed
            case "llama.cpp", "eagle3":
                variants = {f"`{key}`": has(key) for key in ("fc_norm", "norm_output")}
                return variants | {"other than three taps": len(self.taps) != 3} | biased | normed | windowed
        return {}
