import os
from pathlib import Path

import pytest
import tiny
import torch

from distill import hardware
from distill.files import atomic, write_json
from distill.formats.checkpoint import save_drafter
from distill.sampling import Sampler
from distill.settings import DecodingSettings

V1 = "memory/{}memory.limit_in_bytes"


@pytest.mark.parametrize(
    ("groups", "limits", "expected"),
    [
        ("0::/", {"memory.max": "4096"}, 4096),  # a container
        ("0::/job/step", {"job/memory.max": "4096", "job/step/memory.max": "max", "other/memory.max": "1"}, 4096),
        ("4:memory:/docker/a\n1:cpu:/other", {V1.format(""): "4096", V1.format("other/"): "1"}, 4096),
        ("4:memory:/", {V1.format(""): str(2**63 - 4096)}, None),
        (None, {}, None),  # macOS
    ],
)
def test_memory_is_the_least_that_the_machine_and_the_control_groups_allow(
    tmp_path, monkeypatch, groups, limits, expected
):
    files = {f"sys/fs/cgroup/{name}": limit for name, limit in limits.items()}
    for name, text in (files | ({"proc/self/cgroup": groups} if groups else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(hardware, "ROOT", tmp_path)
    machine = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    assert hardware.memory(torch.device("cpu")) == (expected or machine)


def test_a_file_is_on_the_disk_before_it_has_its_name(tmp_path, monkeypatch):
    synced = {}

    def note(descriptor):
        stat = os.fstat(descriptor)
        assert stat.st_ino not in [path.stat().st_ino for path in written()]
        synced[stat.st_ino] = stat.st_size

    def written():
        return [path for path in (tmp_path / "run.json", *tmp_path.glob("drafter/*")) if path.exists()]

    monkeypatch.setattr(os, "fsync", note)
    write_json(tmp_path / "run.json", {"a": 1})
    save_drafter(
        tiny.drafter("eagle3", tiny.target()), tiny.target(), Sampler(), DecodingSettings(), tmp_path / "drafter"
    )
    assert len(written()) == 4 and all(synced.get(path.stat().st_ino) == path.stat().st_size for path in written())


def test_a_folder_is_never_removed_to_make_room(tmp_path):
    write_json(kept := Path(tmp_path, "folder", "kept.json"), {})
    with pytest.raises(OSError), atomic(kept.parent) as scratch:
        scratch.mkdir()
    assert kept.exists()
