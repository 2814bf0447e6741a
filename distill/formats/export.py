"""A drafter as one engine wants it: checked, written, read back, and only then put in place."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

from pydantic import ValidationError
from safetensors import SafetensorError, safe_open

from distill.console import say
from distill.drafters.base import Drafter
from distill.errors import DistillError
from distill.files import read_json, write_json, write_text
from distill.formats import gguf
from distill.formats.card import model_card
from distill.formats.checkpoint import Stored, save_drafter
from distill.formats.commands import Serving
from distill.formats.convert import convert, logit_error
from distill.formats.engines import Pairing, check_engine
from distill.sampling import Sampler
from distill.settings import DecodingSettings, ExportSettings, SamplingSettings, Settings, TargetSettings
from distill.target.loading import Target, load_target
from distill.target.tensors import WEIGHTS

__all__ = ["check_engine", "check_export", "export", "target_of"]

S = TypeVar("S", bound=Settings)
TOLERANCE = 0.1  # of the logits' error beside their spread. Rounding gives a few hundredths; a wrong tensor, about 1.
# What an export may have written if it lists no files.
OLD_FILES = (WEIGHTS, "README.md", "token*", "*.jinja", "vocab*", "merges.txt", "special_tokens*", "generation_config*")


def check_export(
    settings: ExportSettings, family: str, taps: Sequence[int], target: Target, start: Drafter | None = None
) -> None:
    """Refuses, before training, a drafter that one of the engines would misread. A warm `start` keeps its shape."""
    pruned = target.config.to_dict() | {"quantization_config": None}  # what a new drafter without taps is
    pairing = Pairing(family, taps, {} if taps else pruned, target)
    if start and settings.to:
        with TemporaryDirectory() as scratch:
            pairing = _saved(start, target, Sampler(), DecodingSettings(), Path(scratch, "ours"))
    for engine in settings.to:
        pairing.check(engine)
        _own_gguf(engine, settings, target)


def export(
    name: str,
    engine: str,
    out: Path,
    target: Target | None = None,
    settings: ExportSettings | None = None,
    draft_tokens: int | None = None,
) -> str:
    """Writes the drafter `name` into `out`, and returns how to serve it."""
    stored, settings = Stored(name), settings or ExportSettings()
    check_engine(engine, stored.family, stored.reduced)
    earlier, target = _earlier_files(out), target or target_of(stored)
    if out.resolve() in (Path(name).expanduser().resolve(), Path(target.name).resolve()):
        raise DistillError(f"{out} holds what is to be exported. Name a new or empty folder.")
    drafter, own = stored.load(target), _own_gguf(engine, settings, target)
    decoding = _chain(stored, drafter, draft_tokens)
    sampler = target.sampler(_stated(SamplingSettings, stored.notes.get("sampling", {})))

    with _scratch(out) as scratch:
        pairing = _saved(drafter, target, sampler, decoding, scratch / "ours")
        pairing.check(engine)
        notes = pairing.config.pop("distill") | {"engine": engine}
        notes["target"].pop("system", None)  # exports get published
        if source := stored.notes.get("converted_from") if stored.notes else _public(name):
            notes["converted_from"] = source
        (staged := scratch / "export").mkdir()
        copy = convert(engine, drafter, pairing, notes, scratch / "ours", staged, settings.gguf)
        error = logit_error(drafter, copy, target, decoding.draft_tokens)
        if not error <= TOLERANCE:
            raise DistillError(
                f"Read back, the export's logits are off by {error:.0%} of their spread, so it was not kept."
                + " Try `--gguf f16`." * (engine == "llama.cpp" and settings.gguf != "f16")
            )
        obstacle = None
        if engine == "llama.cpp" and not own:
            obstacle = gguf.write_target(target, staged / "target.gguf", settings.gguf)
        serving = Serving(pairing, engine, decoding, obstacle, settings.gguf)
        card = serving.lines(Path(), own and Path(own.name))
        write_text(staged / "README.md", model_card(notes, card))
        size = sum(path.stat().st_size for path in staged.rglob("*"))
        _install(staged, out, notes, [path for path in earlier if not (own and path.exists() and path.samefile(own))])
    say(f"Wrote {size / 1e6:,.1f} MB. Read back, its logits differ from the drafter's by {error:.2%} of their spread.")
    return serving.lines(out.resolve(), own)


def target_of(stored: Stored, name: str | None = None, trust_remote_code: bool = False) -> Target:
    """Without its layers: only its embedding and its head belong to a drafter's logits."""
    where = stored.target or {}
    if name:  # another checkpoint, shown the same prompts
        where = {key: where[key] for key in ("system", "template_args") if key in where} | {"model": name}
    if not where:
        raise DistillError(f"Name the target (--target): the drafter '{stored.name}' does not remember one.")
    try:
        target = load_target(_stated(TargetSettings, where | {"trust_remote_code": trust_remote_code}), layers=False)
    except DistillError as error:
        raise DistillError(str(error) + " If the target has moved, name it with --target." * (not name)) from None
    target.unload()
    return target


def _own_gguf(engine: str, settings: ExportSettings, target: Target) -> Path | None:
    if engine != "llama.cpp" or not settings.target_gguf:
        return None
    gguf.check_target(path := Path(settings.target_gguf).expanduser(), target)
    return path.parent.resolve() / path.name  # a shard's name tells llama.cpp where the others are


def _chain(stored: Stored, drafter: Drafter, depth: int | None) -> DecodingSettings:
    """A published block drafter drafts its whole block, as it was trained to."""
    limit = min(drafter.max_depth, Drafter.max_depth)
    if depth is not None and not 1 <= depth <= limit:
        raise DistillError(f"This drafter proposes 1 to {limit} tokens in a round, not {depth}.")
    asked = ({"draft_tokens": limit} if drafter.one_pass else {}) | stored.notes.get("decoding", {})
    return _stated(DecodingSettings, asked | ({"draft_tokens": depth} if depth else {}))


def _stated(kind: type[S], values: Any) -> S:
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        raise DistillError(
            f"The drafter's config.json misstates `{(*error.errors()[0]['loc'], 'distill')[0]}`."
        ) from None


def _public(name: str) -> str:
    """A hub name, or a folder's name without its place."""
    folder = Path(name).expanduser()
    return folder.resolve().name if folder.is_dir() else name


def _saved(drafter: Drafter, target: Target, sampler: Sampler, decoding: DecodingSettings, folder: Path) -> Pairing:
    """Whatever layout the drafter came in, the checkpoint in `folder` has our names."""
    save_drafter(drafter, target, sampler, decoding, folder)
    with safe_open(folder / WEIGHTS, "pt") as file:
        return Pairing(drafter.family, drafter.taps, read_json(folder / "config.json"), target, file.keys())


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
    except SafetensorError as error:
        raise OSError(f"Cannot write into {out}: {error}") from None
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
        if (staged / name).is_file():  # safetensors writes for the owner alone, and servers run as other users
            shutil.copymode(out / "config.json", staged / name)
        shutil.move(staged / name, out / name)
