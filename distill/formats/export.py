"""A drafter as one engine wants it: checked, written, read back, and only then put in place."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from distill.console import say
from distill.drafters.base import Drafter
from distill.errors import DistillError
from distill.formats import gguf
from distill.formats.card import model_card
from distill.formats.checkpoint import Stored, notes_on, publishable, target_settings, write_drafter
from distill.formats.commands import Serving
from distill.formats.convert import convert, logit_error
from distill.formats.engines import check_engine, refusal
from distill.formats.folder import install, notes_in, scratch_for
from distill.formats.layout import IN_TARGET, Pairing
from distill.settings import DecodingSettings, ExportSettings, SamplingSettings, TargetSettings
from distill.settings.export import Engine
from distill.target.loading import Target, load_target
from distill.target.pretrained import public_name

__all__ = ["check_engine", "check_export", "export", "target_of"]

TOLERANCE = 0.1  # of the logits' error beside their spread. Rounding gives a few hundredths; a wrong tensor, about 1.


def check_export(
    settings: ExportSettings,
    family: str,
    taps: Sequence[int],
    target: Target,
    start: Drafter | None = None,
    reduced: bool = False,
) -> list[Engine]:
    """The engines to export for, before training. One that would misread the drafter is refused if it was named."""
    config = {"draft_vocab_size": 0} if reduced else {}  # of a new drafter, only this is known
    pairing, able = Pairing(family, taps, config, target), []
    if start and settings.engines:  # a warm start keeps its shape
        with TemporaryDirectory() as scratch:
            pairing = write_drafter(start, target, {}, Path(scratch, "ours"))
    for engine in settings.engines:
        if not (reason := refusal(engine, pairing)):
            _own_gguf(engine, settings, target)
            able.append(engine)
        elif settings.to:
            raise DistillError(reason)
        else:
            say(f"No export for {engine}: {reason}")
    return able


def export(
    name: str,
    engine: str,
    out: Path,
    target: Target | None = None,
    settings: ExportSettings | None = None,
    draft_tokens: int | None = None,
) -> str:
    """Writes the drafter `name` into `out`, and returns how to serve it."""
    stored, settings, out = Stored(name), settings or ExportSettings(), out.resolve()
    check_engine(engine, stored.family, stored.reduced)
    empty = not out.exists() or (out.is_dir() and all(path.name.endswith(".partial") for path in out.iterdir()))
    if not empty and "engine" not in notes_in(out):
        raise DistillError(f"{out} already holds something other than an export. Name a new or empty folder.")
    target = target or target_of(stored)
    if out in (Path(name).expanduser().resolve(), Path(target.name).resolve()):
        raise DistillError(f"{out} holds what is to be exported. Name a new or empty folder.")
    drafter, own = stored.load(target), _own_gguf(engine, settings, target)
    decoding = _chain(stored, drafter, draft_tokens)
    sampler = target.sampler(SamplingSettings(**stored.notes.get("sampling", {})))
    notes = publishable(notes_on(drafter, target, sampler, decoding))
    origin = public_name(target.name if name == IN_TARGET else name)
    if source := stored.notes.get("converted_from") if stored.notes else origin:
        notes["converted_from"] = source

    with scratch_for(out) as scratch:
        ours, staged = scratch / "ours", scratch / "staged"
        pairing = write_drafter(drafter, target, notes, ours)
        if reason := refusal(engine, pairing):
            raise DistillError(reason)
        copy = convert(engine, drafter, pairing, ours, staged, decoding.draft_tokens, settings.gguf)
        error = logit_error(drafter, copy, target, decoding.draft_tokens)
        if not error <= TOLERANCE:
            raise DistillError(
                f"Read back, the export's logits are off by {error:.0%} of their spread, so it was not kept."
                + " Try `--gguf f16`." * (engine == "llama.cpp" and settings.gguf != "f16")
            )
        obstacle = None
        if engine == "llama.cpp" and not own:
            obstacle = gguf.write_target(target, staged / "target.gguf", settings.gguf)
        serving = Serving(pairing, engine, decoding, target.settings, out, own, obstacle, settings.gguf)
        shown = target.settings.model_copy(update=notes["target"])
        anywhere = replace(serving, target=shown, folder=Path(), gguf=own and Path(own.name))
        size, notes["engine"] = sum(path.stat().st_size for path in staged.rglob("*")), engine
        install(staged, out, notes, model_card(notes, anywhere.lines()), spared=own)
    say(f"Wrote {size / 1e6:,.1f} MB. Read back, its logits differ from the drafter's by {error:.2%} of their spread.")
    return serving.lines()


def target_of(
    stored: Stored, name: str | None = None, trust_remote_code: bool = False, adapter: str | None = None
) -> Target:
    """Without its layers: only its embedding and its head belong to a drafter's logits."""
    options = {"model": name or None, "adapter": adapter, "trust_remote_code": trust_remote_code}
    given = {key: value for key, value in options.items() if value is not None}
    target = load_target(TargetSettings(**target_settings(stored.name, stored, given)), layers=False)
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
    return DecodingSettings(**asked | ({"draft_tokens": depth} if depth else {}))
