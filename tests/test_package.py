"""The package as someone without a checkout gets it."""

import ast
import json
import os
import shlex
import shutil
import subprocess
import sys
import tarfile
import tomllib
import zipfile
from functools import cache
from importlib.metadata import distribution, packages_distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from processes import ROOT

from distill.cli import app

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
EXTRAS = {name: lines for name, lines in PROJECT["optional-dependencies"].items() if name != "dev"}
STRAYS = "my-chats.jsonl", "data/my-chats.jsonl"
BRIEFLY = "data.tokens=600", "data.max_new_tokens=16", "train.steps=2", "eval.limit=2", "eval.max_new_tokens=8"


def call(*command, status=0, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == status, done.stderr
    return done


def names(requirements):
    return {canonicalize_name(Requirement(line).name) for line in requirements}


def test_what_is_imported_is_declared_and_what_is_required_is_imported():
    modules = set()
    for path in (ROOT / "distill").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                full = [node.module] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
                modules |= {name.partition(".")[0] for name in full}
    homes = packages_distributions()
    imported = names(homes[module][0] for module in modules - sys.stdlib_module_names - {"distill"})
    required, optional = names(PROJECT["dependencies"]), names(line for lines in EXTRAS.values() for line in lines)
    assert imported - optional == required - {"backports-zstd"}


def test_every_commands_help_comes_before_torch_is_imported():
    commands = [command.name or command.callback.__name__ for command in app.registered_commands]
    script = f"""
import sys
from distill.cli import app
for command in {commands}:
    app([command, "--help"], prog_name="distill", standalone_mode=False)
assert "torch" not in sys.modules
"""
    assert call(sys.executable, "-c", script).stdout.count("Usage:") == len(commands)


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A repository of the tracked files as they are now, with a user's own files lying about."""
    folder = tmp_path_factory.mktemp("checkout")
    for name in call("git", "ls-files", cwd=ROOT).stdout.splitlines():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    git = "git", "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"
    for step in ("init", "add .", "commit --message all"):
        call(*git, *step.split(), cwd=folder)
    for name in STRAYS:
        (folder / name).write_text("{}")
    return folder


@pytest.fixture(scope="module")
def built(checkout):
    call(sys.executable, "-m", "hatchling", "build", cwd=checkout)
    return {"sdist": next(checkout.glob("dist/*.tar.gz")), "wheel": next(checkout.glob("dist/*.whl"))}


def lend(lines, site, extras=()):
    """Links these requirements and theirs from our environment into `site`, except for `datasets`."""
    for wanted in map(Requirement, lines):
        applies = not wanted.marker or any(wanted.marker.evaluate({"extra": extra}) for extra in ("", *extras))
        if applies and wanted.name != "datasets":
            found = distribution(wanted.name)
            new = [top for top in {file.parts[0] for file in found.files} if not (site / top).exists()]
            for top in new:
                (site / top).symlink_to(found.locate_file(top))
            if new or wanted.extras:
                lend(found.requires or [], site, wanted.extras)


@pytest.fixture(scope="module")
def installed(checkout, built, tmp_path_factory):
    """Gives the `bin` of an environment that has the package and what it requires: no extra, and no `datasets`."""

    @cache
    def by(way):
        home = tmp_path_factory.mktemp(way)
        call(sys.executable, "-m", "venv", "--without-pip", home)
        source = f"git+{checkout.as_uri()}" if way == "git" else built[way]
        call(sys.executable, "-m", "pip", "--python", home / "bin/python", "install", "--no-deps", source)
        lend(PROJECT["dependencies"], next(home.glob("lib/python*/site-packages")))
        return home / "bin"

    return by


@pytest.fixture
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


@pytest.mark.slow
def test_the_distributions_hold_the_project_and_nothing_else(checkout, built):
    tracked = call("git", "ls-files", "distill", "recipes", "data", cwd=checkout).stdout.split()
    with zipfile.ZipFile(built["wheel"]) as wheel, tarfile.open(built["sdist"]) as sdist:
        packed, sources = wheel.namelist(), {name.partition("/")[2] for name in sdist.getnames()}
        metadata = wheel.read(next(name for name in packed if name.endswith("/METADATA"))).decode()
    assert {name.removeprefix("draft_distill.bundled/") for name in packed if ".dist-info/" not in name} == set(tracked)
    assert {top for name in packed if (top := name.partition("/")[0]).isidentifier()} == {"distill"}
    assert "distill/py.typed" in packed and any(name.endswith("/LICENSE") for name in packed)
    assert sources >= {*tracked, "LICENSE", "README.md", "tests/conftest.py"} and not sources & set(STRAYS)
    assert "Requires-Dist: draft-distill" not in metadata  # pip might look for that on an index


@pytest.mark.slow
@pytest.mark.parametrize("way", ["wheel", "git"])
def test_the_quickstart_runs_anywhere_without_datasets_or_an_extra(installed, elsewhere, target_folder, way):
    distill, python = installed(way) / "distill", installed(way) / "python"
    for library in ("datasets", "deepspeed", "wandb"):
        assert "ModuleNotFoundError" in call(python, "-c", f"import {library}", status=1).stderr
    recipes = Path(call(distill, "recipes").stdout.strip())
    assert recipes.is_relative_to(python.parent.parent)
    launcher = python, "-m", "accelerate.commands.launch", "--config_file", recipes / "accelerate/single.yaml"
    start = [distill] if way == "wheel" else [*launcher, "-m", "distill"]
    call(*start, "run", "quickstart", f"target.model={target_folder}", *BRIEFLY)
    assert json.loads(Path("runs/quickstart/report.json").read_bytes())["prompts"] == 2
    assert "<style>" in Path("runs/quickstart/report.html").read_text(encoding="utf-8")
    asked = "--drafter", "runs/quickstart/drafter", "--prompt", "Hi", "--max-new-tokens", "4", "--json"
    assert json.loads(call(distill, "complete", *asked).stdout)["token_ids"]


@pytest.mark.slow
@pytest.mark.parametrize("extra", EXTRAS)
def test_a_missing_extra_is_named_with_its_libraries_before_any_work(installed, elsewhere, target_folder, extra):
    Path("adapter_config.json").write_text("{}")
    keys = {"lora": ["target.adapter=."], "quantize": ["target.quantize=int8"], "wandb": ["train.wandb=drafts"]}
    zero = {"ACCELERATE_USE_DEEPSPEED": "true"} if extra == "deepspeed" else {}
    run = installed("wheel") / "distill", "run", "quickstart", f"target.model={target_folder}", *keys.get(extra, [])
    (line,) = call(*run, *BRIEFLY, status=2, env=os.environ | zero).stderr.splitlines()
    python, *words = shlex.split(line.partition("Run: ")[2])
    assert Path(python).parent == installed("wheel") and words == ["-m", "pip", "install", *EXTRAS[extra]]
    assert not Path("runs").exists()
