"""A drafter as one engine wants it: checked, written, read back, and only then put in place."""

import shlex
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from pydantic import ValidationError
from safetensors.torch import load_file, save_file
from torch import Tensor

from distill.console import say
from distill.drafters.base import Drafter
from distill.errors import DistillError
from distill.files import read_json, write_json, write_text
from distill.formats import assistant, gguf
from distill.formats.card import model_card
from distill.formats.checkpoint import Stored, save_drafter
from distill.formats.engines import BLOCK_FAMILIES, Pairing, check_engine
from distill.formats.gguf import Config, Tensors
from distill.formats.tapped import WEIGHTS
from distill.sampling import Sampler
from distill.settings import DecodingSettings, ExportSettings, SamplingSettings, TargetSettings
from distill.target.loading import Target, load_target

__all__ = ["check_engine", "check_export", "export"]

TOLERANCE = 0.1  # of the logits' error beside their spread. Rounding gives a few hundredths; a wrong tensor, about 1.
PROBE = "Verification hides a drafter's faults: the text stays right, and only its speed shows them. 12 + 30 = 42.\n"
OLD_FILES = ("model.safetensors", "README.md", "token*", "*.jinja", "generation_config.json")  # where none are listed


def check_target(engine: str, family: str, taps: Sequence[int], traits: dict[str, Any]) -> None:
    """Superseded by `check_export`."""


def check_export(
    settings: ExportSettings, family: str, taps: Sequence[int], target: Target, start: Drafter | None = None
) -> None:
    """Refuses, before training, a drafter that one of the engines would misread. A warm `start` keeps its shape."""
    pairing = Pairing(family, taps, {} if taps else target.config.to_dict(), target)  # a pruned target, if no taps
    if start and settings.to:
        with TemporaryDirectory() as scratch:
            pairing = _saved(start, target, Sampler(), DecodingSettings(), Path(scratch, "ours"))
    for engine in settings.to:
        pairing.check(engine)
    if "llama.cpp" in settings.to and settings.target_gguf:
        gguf.check_target(Path(settings.target_gguf).expanduser(), target)


def export(
    name: str,
    engine: str,
    out: Path,
    target: Target | str | None = None,
    settings: ExportSettings | None = None,
    draft_tokens: int | None = None,
) -> str:
    """Writes the drafter `name` into `out`, and returns how to serve it."""
    stored, settings = Stored(name), (settings or ExportSettings()).model_copy(update={"to": [engine]})
    check_engine(engine, stored.family, stored.reduced)
    earlier = _earlier_files(out)
    if Path(name).expanduser().resolve() == out.resolve():
        raise DistillError(f"{out} is the drafter itself. Name a new or empty folder.")
    if not isinstance(target, Target):
        target = _load_target(stored, target)
    drafter = stored.load(target)
    decoding = _decoding(stored, drafter, draft_tokens)
    sampler = target.sampler(SamplingSettings(**stored.notes.get("sampling", {})))

    with _scratch(out) as scratch:
        ours, staged = scratch / "ours", scratch / "export"
        pairing = _saved(drafter, target, sampler, decoding, ours)
        notes = pairing.config.pop("distill") | {"engine": engine}
        if source := stored.notes.get("converted_from") if stored.notes else _public(name):
            notes["converted_from"] = source
        pairing.check(engine)
        given = Path(settings.target_gguf).expanduser().resolve() if settings.target_gguf else None
        if engine == "llama.cpp" and given:
            gguf.check_target(given, target)

        staged.mkdir()
        back = _write(engine, pairing, notes, ours, staged, settings.gguf)
        error = _error(drafter, Stored(str(back)).load(target), target, decoding.draft_tokens)
        if not error <= TOLERANCE:
            raise DistillError(
                f"Read back, the export's logits are off by {error:.0%} of their spread, so it was not kept."
                + " Try `--gguf f16`." * (engine == "llama.cpp" and settings.gguf != "f16")
            )
        say(f"Read back, the export's logits differ from the drafter's by {error:.2%} of their spread.")

        obstacle = None
        if engine == "llama.cpp" and not given:
            obstacle = gguf.write_target(target, staged / "target.gguf", settings.gguf)

        def serving(folder: Path, model: str, file: Path | None) -> str:
            if engine != "llama.cpp":
                return pairing.command(engine, decoding, folder, model)
            served = str(file or folder / "target.gguf")
            return _conversion(obstacle, model, served, settings.gguf) + pairing.command(
                engine, decoding, folder / "drafter.gguf", served
            )

        card = serving(Path(), target.name, given and Path(given.name))
        write_text(staged / "README.md", model_card(notes, card))
        _install(staged, out, notes, [path for path in earlier if path.resolve() != given])
    return serving(out.resolve(), target.name, given)


def _load_target(stored: Stored, name: str | None) -> Target:
    """Its embedding and head belong to the drafter's logits."""
    where = stored.notes.get("target", {})
    if name:  # the template's arguments still hold, but not the old place
        where = {key: where[key] for key in ("system", "template_args") if key in where} | {"model": name}
    if not where:
        raise DistillError(f"Name the target (--target): the drafter '{stored.name}' does not remember one.")
    try:
        return load_target(TargetSettings(**where))
    except DistillError as error:
        raise DistillError(str(error) + " If the target has moved, name it with --target." * (not name)) from None


def _decoding(stored: Stored, drafter: Drafter, depth: int | None) -> DecodingSettings:
    usual = drafter.max_depth if drafter.one_pass else DecodingSettings().draft_tokens
    asked = {"draft_tokens": min(usual, Drafter.max_depth)} | stored.notes.get("decoding", {})
    limit = min(drafter.max_depth, Drafter.max_depth)
    if depth is not None and not 1 <= depth <= limit:
        raise DistillError(f"This drafter proposes 1 to {limit} tokens in a round, not {depth}.")
    try:
        return DecodingSettings(**asked | ({"draft_tokens": depth} if depth else {}))
    except ValidationError:
        raise DistillError(f"The config.json of '{stored.name}' misstates `decoding`.") from None


def _public(name: str) -> str:
    """A hub name, or a folder's name without its place."""
    folder = Path(name).expanduser()
    return folder.resolve().name if folder.is_dir() else name


def _saved(drafter: Drafter, target: Target, sampler: Sampler, decoding: DecodingSettings, folder: Path) -> Pairing:
    """Whatever layout the drafter came in, the checkpoint in `folder` has our names."""
    save_drafter(drafter, target, sampler, decoding, folder)
    config = read_json(folder / "config.json")
    if drafter.taps and config["rope_parameters"]["rope_type"] in ("default", "llama3"):
        # Published drafters often state the length that they trained at, which engines take for a limit.
        config["max_position_embeddings"] = max(config["max_position_embeddings"], target.position_limit)
    return Pairing(drafter.family, drafter.taps, config, target, list(load_file(folder / WEIGHTS)))


def _write(engine: str, pairing: Pairing, notes: dict[str, Any], ours: Path, staged: Path, precision: str) -> Path:
    """Converts the checkpoint `ours` into `staged`. Returns a folder with what an engine finds there, for `Stored`."""
    config, tensors, depth = pairing.config, load_file(ours / WEIGHTS), notes["decoding"]["draft_tokens"]
    if engine == "llama.cpp":
        kind = "dflash" if pairing.family in BLOCK_FAMILIES else gguf.MODELS[config["model_type"]]
        kind = "eagle3" if pairing.family == "eagle3" else kind
        gguf.write(staged / "drafter.gguf", kind, config, tensors, pairing.target, precision, pairing.taps)
        write_json(staged / "config.json", {"distill": notes})
        found = gguf.read(staged / "drafter.gguf", list(tensors))
    else:
        tensors = {name: x.bfloat16() if x.is_floating_point() else x for name, x in tensors.items()}
        own = {"dtype": "bfloat16", "distill": notes}
        if engine != "transformers" or not pairing.taps:
            shutil.copytree(ours, staged, ignore=shutil.ignore_patterns(WEIGHTS), dirs_exist_ok=True)
            save_file(tensors, staged / WEIGHTS, {"format": "pt"})
            write_json(staged / "config.json", config | own)
            if engine == "transformers":  # left to itself, it varies the length of its drafts
                fixed = {"num_assistant_tokens_schedule": "constant", "assistant_confidence_threshold": 0.0}
                path = staged / "generation_config.json"
                write_json(path, read_json(path) | fixed | {"num_assistant_tokens": depth})
            return staged
        write_json(staged / "config.json", assistant.write(staged, config, tensors, depth) | own)
        found = assistant.read(staged, bool(config.get("is_causal")))
    return _as_checkpoint(ours, config | found[0] | {"distill": notes}, found[1])


def _as_checkpoint(like: Path, config: Config, tensors: Tensors) -> Path:
    folder = shutil.copytree(like, like.with_name("back"), ignore=shutil.ignore_patterns(WEIGHTS))
    save_file({name: x.contiguous() for name, x in tensors.items()}, folder / WEIGHTS, {"format": "pt"})
    write_json(folder / "config.json", config)
    return folder


def _error(drafter: Drafter, copy: Drafter, target: Target, depth: int) -> float:
    """How far the copy's logits lie from the drafter's, beside their spread, on a short text and random states."""
    same = drafter.vocabulary is None or (copy.vocabulary is not None and copy.vocabulary.equal(drafter.vocabulary))
    if tuple(copy.taps) != tuple(drafter.taps) or len(copy.head) != len(drafter.head) or not same:
        return 1.0
    tokens = torch.tensor([target.tokenizer.encode(PROBE)[: target.position_limit]], device=target.device)
    shape = *tokens.shape, len(drafter.taps), target.head.weight.shape[1]
    taps = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(target.device)
    anchors = torch.arange(tokens.shape[1], device=target.device)[None] % 4 == 3

    @torch.no_grad()
    def logits(of: Drafter) -> Tensor:
        with target.autocast():
            found = of.rows(tokens, taps, anchors, depth).logits(of.head).float()
        return found - found.mean(-1, keepdim=True)

    expected = logits(drafter)
    return float((logits(copy) - expected).norm() / expected.norm())


def _conversion(obstacle: str | None, model: str, file: str, precision: str) -> str:
    """The lines that make the target's GGUF, where we could not."""
    if not obstacle:
        return ""
    source = [model] if Path(model).is_dir() else ["--remote", model]
    words = ["python", "convert_hf_to_gguf.py", *source, "--outtype", precision, "--outfile", file]
    return f"# We cannot write this target as GGUF: {obstacle}. In a checkout of llama.cpp:\n{shlex.join(words)}\n"


def _earlier_files(out: Path) -> list[Path]:
    """What an earlier export put into `out`. A folder that holds anything else and no export is refused."""
    notes = read_json(out / "config.json").get("distill") if (out / "config.json").is_file() else None
    if isinstance(notes, dict) and "engine" in notes:
        patterns = notes.get("files", OLD_FILES)
        return [path for path in out.iterdir() if any(map(path.match, patterns))]
    if out.exists() and not (out.is_dir() and all(path.name.endswith(".partial") for path in out.iterdir())):
        raise DistillError(f"{out} already holds something other than an export. Name a new or empty folder.")
    return []


@contextmanager
def _scratch(out: Path) -> Iterator[Path]:
    """Inside `out`, so that it shares its disk, and under one name, so that the next export clears a killed one's."""
    scratch, new = out / ".export.partial", not out.exists()
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir(parents=True)
    try:
        yield scratch
    finally:
        shutil.rmtree(scratch)
        if new and not any(out.iterdir()):
            out.rmdir()


def _install(staged: Path, out: Path, notes: dict[str, Any], earlier: list[Path]) -> None:
    """Replaces an earlier export's files, and leaves alone whatever else has been put beside them."""
    config = read_json(staged / "config.json")
    files = sorted(path.name for path in staged.iterdir() if path.name != "config.json")
    if foreign := [out / name for name in files if (out / name).exists() and out / name not in earlier]:
        raise DistillError(f"{foreign[0]} is no part of the earlier export. Move it, or name a new folder.")
    for path in earlier:
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    # The config goes first: it marks the folder as an export, which a second attempt may replace.
    write_json(out / "config.json", config | {"distill": notes | {"files": files}})
    for name in files:
        shutil.move(staged / name, out / name)
