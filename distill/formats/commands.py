"""The lines that serve an export."""

import json
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from distill.formats.engines import BLOCK_FAMILIES, METHODS, Pairing
from distill.settings import DecodingSettings

MERGED = "MERGED_MODEL"  # no such model exists, so a command that is pasted unread fails, and serves no wrong one


@dataclass(frozen=True)
class Serving:
    pairing: Pairing
    engine: str
    decoding: DecodingSettings
    obstacle: str | None = None  # why we have not written the target's GGUF
    precision: str = "f16"

    def lines(self, folder: Path, gguf: Path | None = None) -> str:
        """For the export in `folder`; `gguf` is the user's own of the target. Python for transformers, else shell."""
        target, inside = self.pairing.target, self.pairing.family == "mtp"
        model = str(folder) if inside else MERGED if target.settings.adapter else target.name
        notes = [f"# {' '.join(note.split())}" for note in self._notes(gguf)]
        if self.engine == "transformers":
            return "\n".join([*notes, *self._python(folder)])
        if self.engine == "llama.cpp":
            gguf = gguf or folder / "target.gguf"
            if self.obstacle:
                source = [model] if model == MERGED or Path(model).is_dir() else ["--remote", model]
                options = ["--outtype", self.precision, "--outfile", str(gguf)]
                notes.append(shlex.join(["python", "convert_hf_to_gguf.py", *source, *options]))
            words = self._llama_cpp(gguf, folder / "drafter.gguf")
        else:
            words = (self._vllm if self.engine == "vllm" else self._sglang)(model, None if inside else folder)
            words += ["--revision", target.revision] if target.revision and model == target.name else []
            words += ["--trust-remote-code"] * target.settings.trust_remote_code
        if arguments := target.settings.template_args:  # the drafter knows only replies that were written so
            words += [f"--{'default-' * (self.engine != 'llama.cpp')}chat-template-kwargs", json.dumps(arguments)]
        return "\n".join([*notes, shlex.join(words)])

    @property
    def method(self) -> str:
        return METHODS[self.engine][self.pairing.family]

    def _notes(self, gguf: Path | None) -> Iterator[str]:
        settings = self.pairing.target.settings
        if settings.adapter and self.pairing.family == "mtp":
            yield f"This is a copy of the base model. The layer was trained for it with the adapter {settings.adapter}."
        elif settings.adapter and not gguf:
            yield f"The target, {MERGED}, is {settings.model} with the adapter {settings.adapter} merged in."
        if settings.quantize:
            yield f"The drafter was trained for the target in {settings.quantize}. This serves it as it is stored."
        if self.obstacle:
            yield f"We cannot write this target as GGUF: {self.obstacle}. In a checkout of llama.cpp:"

    def _llama_cpp(self, target: Path, drafter: Path) -> list[str]:
        words = ["llama-server", "-m", str(target), "-md", str(drafter), "--spec-type", self.method]
        return [*words, "--spec-draft-n-max", str(self.decoding.draft_tokens), "--metrics"]

    def _vllm(self, target: str, drafter: Path | None) -> list[str]:
        speculation = {"method": self.method, "num_speculative_tokens": self.decoding.draft_tokens}
        if drafter:
            speculation["model"] = str(drafter)
        if self.decoding.drafts == "sampled":
            speculation["draft_sample_method"] = "probabilistic"
            if self.decoding.verification == "block":
                speculation["rejection_sample_method"] = "block"
        return ["vllm", "serve", target, "--speculative-config", json.dumps(speculation)]

    def _sglang(self, target: str, drafter: Path | None) -> list[str]:
        pairing, depth = self.pairing, self.decoding.draft_tokens
        words = ["sglang", "serve", "--model-path", target]
        if drafter:  # SGLang does not cast between the target's dtype and the drafter's
            words += ["--speculative-draft-model-path", str(drafter), "--dtype", "bfloat16"]
        words += ["--speculative-algorithm", self.method, "--speculative-num-draft-tokens", str(depth + 1)]
        if pairing.family not in BLOCK_FAMILIES:
            words += ["--speculative-num-steps", str(depth), "--speculative-eagle-topk", "1"]
        if pairing.family == "dspark":
            words += ["--speculative-dspark-block-size", str(depth)]
        if 0 < (limit := pairing.config.get("max_position_embeddings") or 0) < pairing.target.served_positions:
            words += ["--context-length", str(limit)]  # or it refuses to start
        return words

    def _python(self, folder: Path) -> list[str]:
        place = repr(str(folder))
        if self.pairing.family == "mtp":
            load = f"target = transformers.AutoModelForCausalLM.from_pretrained({place})"
            return [load, "target.generate(**inputs, use_mtp=True)"]
        loader, trust, method = "AutoModelForCausalLM", "", ""
        if self.pairing.taps:
            loader, method = "AutoModel", f", speculation_type={self.method!r}"
            trust = ", trust_remote_code=True" * self.pairing.config["is_causal"]
        return [
            f"drafter = transformers.{loader}.from_pretrained({place}, dtype=target.dtype{trust})",
            f"target.generate(**inputs, assistant_model=drafter.to(target.device){method})",
        ]
