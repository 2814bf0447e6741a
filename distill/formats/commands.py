"""The lines that serve an export."""

import json
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from distill.drafters import family_class
from distill.formats.layout import Pairing, layout
from distill.settings import DecodingSettings, TargetSettings

MERGED = "MERGED_MODEL"  # no such model exists, so a command that is pasted unread fails, and serves no wrong one


@dataclass(frozen=True)
class Serving:
    pairing: Pairing
    engine: str
    decoding: DecodingSettings
    target: TargetSettings
    folder: Path  # of the export
    gguf: Path | None  # the user's own of the target
    obstacle: str | None  # why we have not written the target's GGUF
    precision: str

    def lines(self) -> str:
        """Python for transformers, else shell."""
        notes = [f"# {' '.join(note.split())}" for note in self._notes()]
        shell = {"vllm": self._vllm, "sglang": self._sglang, "llama.cpp": self._llama_cpp}
        return "\n".join([*notes, *shell.get(self.engine, self._python)()])

    @property
    def method(self) -> str:
        return layout(self.pairing.family).methods[self.engine]

    @property
    def inside(self) -> bool:
        """Whether the export is a copy of the target, with the drafter in it."""
        return bool(layout(self.pairing.family).write_back)

    @property
    def model(self) -> str:
        return str(self.folder) if self.inside else MERGED if self.target.adapter else self.target.model

    def _notes(self) -> Iterator[str]:
        target = self.target
        if target.adapter and self.inside:
            yield f"This is a copy of the base model. The layer was trained for it with the adapter {target.adapter}."
        elif target.adapter and not self.gguf:
            yield f"The target, {MERGED}, is {target.model} with the adapter {target.adapter} merged in."
        if target.quantize:
            yield f"The drafter was trained for the target in {target.quantize}. This serves it as it is stored."
        if self.obstacle:
            yield f"We cannot write this target as GGUF: {self.obstacle}. In a checkout of llama.cpp:"

    def _llama_cpp(self) -> Iterator[str]:
        target = str(self.gguf or self.folder / "target.gguf")
        if self.obstacle:
            local = self.model == MERGED or self.model.startswith(("/", "."))
            source = [self.model] if local else ["--remote", self.model]
            options = ["--outtype", self.precision, "--outfile", target]
            yield shlex.join(["python", "convert_hf_to_gguf.py", *source, *options])
        words = ["llama-server", "-m", target, "-md", str(self.folder / "drafter.gguf"), "--spec-type", self.method]
        words += ["--spec-draft-n-max", str(self.decoding.draft_tokens), "--metrics"]
        yield shlex.join(words + self._template("--chat-template-kwargs"))

    def _vllm(self) -> Iterator[str]:
        speculation = {"method": self.method, "num_speculative_tokens": self.decoding.draft_tokens}
        if not self.inside:
            speculation["model"] = str(self.folder)
        if self.decoding.drafts == "sampled":
            speculation["draft_sample_method"] = "probabilistic"
            if self.decoding.verification == "block":
                speculation["rejection_sample_method"] = "block"
        words = ["vllm", "serve", self.model, "--speculative-config", json.dumps(speculation)]
        yield shlex.join(words + self._loading())

    def _sglang(self) -> Iterator[str]:
        pairing, depth = self.pairing, self.decoding.draft_tokens
        words = ["sglang", "serve", "--model-path", self.model]
        if not self.inside:  # SGLang does not cast between the target's dtype and the drafter's
            words += ["--speculative-draft-model-path", str(self.folder), "--dtype", "bfloat16"]
        words += ["--speculative-algorithm", self.method, "--speculative-num-draft-tokens", str(depth + 1)]
        if not family_class(pairing.family).one_pass:
            words += ["--speculative-num-steps", str(depth), "--speculative-eagle-topk", "1"]
        if self.method == "DSPARK":
            words += ["--speculative-dspark-block-size", str(depth)]
        if 0 < (limit := pairing.config.get("max_position_embeddings") or 0) < pairing.target.served_positions:
            words += ["--context-length", str(limit)]  # or it refuses to start
        yield shlex.join(words + self._loading())

    def _python(self) -> Iterator[str]:
        place, loader, trust, method = repr(str(self.folder)), "AutoModelForCausalLM", "", ""
        if self.inside:
            yield f"target = transformers.{loader}.from_pretrained({place})"
            yield f"target.generate(**inputs, {self.method}=True)"
            return
        if self.pairing.taps:
            loader, method = "AutoModel", f", speculation_type={self.method!r}"
            trust = ", trust_remote_code=True" * self.pairing.config["is_causal"]
        yield f"drafter = transformers.{loader}.from_pretrained({place}, dtype=target.dtype{trust})"
        yield f"target.generate(**inputs, assistant_model=drafter.to(target.device){method})"

    def _loading(self) -> list[str]:
        """The target's options, which vLLM and SGLang spell alike."""
        target = self.target
        words = ["--revision", target.revision] if target.revision and self.model == target.model else []
        words += ["--trust-remote-code"] * target.trust_remote_code
        return words + self._template("--default-chat-template-kwargs")

    def _template(self, option: str) -> list[str]:
        """The drafter knows only replies that were written with these arguments."""
        return [option, json.dumps(self.target.template_args)] if self.target.template_args else []
