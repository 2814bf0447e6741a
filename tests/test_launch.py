"""launch.sh in a copy of the checkout, with stand-ins for pip and the launcher that say how they were called."""

import os
import shutil
import subprocess
import sys

import pytest
from processes import ROOT

PYTHON = f"""#!/bin/sh
if [ "$1" = -m ]; then echo "$*" >&2; else exec "{sys.executable}" "$@"; fi
"""


@pytest.fixture
def launch(tmp_path):
    root = tmp_path / "a checkout"
    (root / ".venv/bin").mkdir(parents=True)
    for name in ("launch.sh", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, root)
    for name, script in {"python": PYTHON, "pip": "", "accelerate": '#!/bin/sh\necho "accelerate $*" >&2'}.items():
        (root / ".venv/bin" / name).write_text(script)
        (root / ".venv/bin" / name).chmod(0o755)

    def call(*arguments, status=0, **environment):
        environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""} | environment
        done = subprocess.run([root / "launch.sh", *arguments], capture_output=True, text=True, env=environment)
        assert done.returncode == status, done.stderr
        return done.stderr.replace(str(root), "ROOT")

    return call


def test_the_tests_install_everything_once(launch):
    assert "--editable ROOT[dev]" in (first := launch("test", "-x")) and first.endswith("-m not slow -x\n")
    assert launch("gpu") == "-m pytest -m gpu\n" and launch("install", "wandb") == ""
    assert "STRATEGY must be" in launch("quickstart", status=2, STRATEGY="zero4")


@pytest.mark.slow
def test_a_recipe_installs_only_what_it_needs(launch):
    said = launch("quickstart")
    assert "--editable ROOT\n" in said and "ROOT[" not in said and "--num_processes 1 " in said
    said = launch("quickstart", "train.wandb=x", STRATEGY="ZeRO2", PROCESSES="3")
    assert said.count("pip install") == 2 and "ROOT[wandb]" in said and "ROOT[deepspeed]" in said
    assert "--config_file ROOT/recipes/accelerate/zero2.yaml --num_processes 3 " in said
    assert "'train.steps'" in launch("quickstart", "train.step=1", status=2)
    assert "no extra 'wand'" in launch("install", "wand", status=2)
