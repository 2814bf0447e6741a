"""Checkpoints that speculators and SpecForge write give the same logits here as there."""

import os
import subprocess
from functools import cache
from pathlib import Path

import peer
import pytest
import tiny
import torch

from distill.formats.checkpoint import Stored, save_drafter
from distill.sampling import Sampler
from distill.settings import DecodingSettings, TargetSettings
from distill.target.loading import load_target

pytestmark = pytest.mark.slow
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
HOME = Path(os.environ.get("DISTILL_PEERS") or CACHE / "draft-distill" / "peers")


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    folder = tmp_path_factory.mktemp("target")
    tiny.model(num_hidden_layers=8, rope_parameters=peer.LLAMA3).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return load_target(TargetSettings(model=str(folder), dtype="float32"))


@pytest.fixture(scope="module")
def written(target, tmp_path_factory):
    @cache
    def by(name):
        if not (HOME / name / ".installed").exists():
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed: run tests/peers.sh")
        out, offline = tmp_path_factory.mktemp(name), {"HF_HUB_OFFLINE": "1", "TORCHDYNAMO_DISABLE": "1"}
        command = [HOME / name / "bin" / "python", peer.__file__, name, target.name, out]
        return out, subprocess.run(command, env=os.environ | offline, capture_output=True, text=True)

    return by


@pytest.mark.parametrize(("name", "case"), [(name, case) for name, cases in peer.CASES.items() for case in cases])
@torch.no_grad()
def test_a_peers_checkpoint_gives_the_peers_logits_also_once_we_have_saved_it(name, case, target, written, tmp_path):
    out, process = written(name)
    assert process.returncode == 0, process.stderr[-3000:]
    stored, expected = Stored(str(out / case)), torch.load(out / case / "expected.pt")
    assert stored.family == case.split("-")[0]
    assert stored.target == ({"model": target.name} if name == "speculators" else None)
    imported = stored.load(target)
    assert imported.own_embedding == ("own-embedding" in case or "narrow" in case)
    save_drafter(imported, target, Sampler(), DecodingSettings(), tmp_path / "ours")
    anchors = torch.zeros_like(peer.TOKENS, dtype=torch.bool).index_fill(1, expected["anchors"], True)
    for drafter in (imported, Stored(str(tmp_path / "ours")).load(target)):
        taps = target.states(peer.TOKENS, drafter.taps).taps
        rows = drafter.rows(peer.TOKENS, taps, anchors, expected["logits"].shape[1])
        torch.testing.assert_close(rows.logits(drafter.head), expected["logits"], atol=2e-4, rtol=1e-4)
        torch.testing.assert_close(rows.confidence, expected.get("confidence"), atol=2e-4, rtol=1e-4)
        assert stored.reduced == (drafter.vocabulary is not None)
        assert not stored.reduced or torch.equal(drafter.vocabulary, peer.KEPT.nonzero()[:, 0])
