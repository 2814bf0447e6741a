import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from distill.errors import DistillError
from distill.files import bundled
from distill.recipe import load_recipe, validate
from distill.settings import TargetSettings


@pytest.mark.parametrize("path", sorted(bundled("recipes").glob("*.yaml")), ids=lambda path: path.stem)
def test_bundled_recipes_load_by_name_and_by_path(path):
    assert load_recipe(path.stem) == load_recipe(path)
    assert load_recipe(path).output == f"runs/{path.stem}"


def test_overrides_are_typed_by_the_schema():
    overrides = ["train.learning_rate=1e-3", "output=007", "drafter.taps=[1, 2, 3]", "loss.name={kl: 1, ce: 0.1}"]
    recipe = load_recipe(
        "quickstart", [*overrides, "drafter.causal=false", "export.to=vllm", "sampling.temperature=null"]
    )
    assert (recipe.train.learning_rate, recipe.output, recipe.drafter.taps) == (1e-3, "007", [1, 2, 3])
    assert (recipe.loss.name, recipe.drafter.causal, recipe.export.to) == ({"kl": 1, "ce": 0.1}, False, ["vllm"])
    assert recipe.sampling.temperature is None


def test_the_letter_case_of_a_choice_means_nothing():
    loud = load_recipe("quickstart", ["drafter.family=DSpark", "train.optimizer=AdamW", "export.to=[vLLM]", "output=A"])
    assert (loud.drafter.family, loud.train.optimizer, loud.export.to, loud.output) == (
        "dspark",
        "adamw",
        ["vllm"],
        "A",
    )
    assert validate(TargetSettings, {"model": "M", "dtype": "Float32"}).dtype == "float32"  # as a flag or from Python


def test_an_override_of_one_budget_replaces_the_other():
    recipe = load_recipe("quickstart", ["train.steps=5", "data.tokens=1000"])
    assert (recipe.train.steps, recipe.train.minutes, recipe.data.tokens, recipe.data.minutes) == (5, None, 1000, None)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("train.stpes=3", "Unknown key 'train.stpes'.*'train.steps'"),
        ("steps=3", "'train.steps'"),
        ("trian.steps=3", "Unknown key 'trian'.*'train'"),
        ("train.steps.more=3", "'train.steps'"),
        ("loss.name=revers_kl", "'reverse_kl'"),
        ("loss.name=kl+-1*tv", "positive weights"),
        ("drafter.family=eagle", "'eagle3'"),
        ("train.optimizer=adam", "train.optimizer.*'adamw'"),
        ("drafter.vocabulary=ful", "'full'"),
        ("export.to=[vlm]", "'vllm'"),
        ("target.dtype=float16", "target.dtype"),
        ("train.steps=true", "train.steps.*integer"),
        ("sampling.temperature=0,7", "'0,7'.*sampling.temperature"),
        ("sampling.temperature=nan", "finite"),
        ("data.tokens=-5", "data.tokens"),
        ("target=gpt2", "section.*target.model"),
        ("target.model=", "needs `target.model`"),
        ("train.steps", "looks like"),
        ("data.replies=given", "needs a `data.source`"),
        ("data.server=http://me:secret@localhost", "takes no key"),
        ("train.steps=3 train.epochs=1", "one training budget"),
        ("train.on_policy=0.5 loss.name=bv", "own text"),
    ],
)
def test_a_mistake_is_refused_with_its_mend(overrides, message):
    with pytest.raises(DistillError, match=message):
        load_recipe("quickstart", overrides.split())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_recipe_as_windows_saves_it(tmp_path, encoding):
    (tmp_path / "a.yaml").write_bytes("target:\r\n  model: café\r\n\r\ntrain:\r\n".encode(encoding))
    assert load_recipe(tmp_path / "a.yaml").target.model == "café"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\nseed: 2", "'seed' is given twice"),
        ("target:\n\tmodel: x", "line 2"),
        ("target:\n  model:\xa0a\n  dtype: auto", "no-break space"),
        ("- a", "keys and values"),
        ("", "target.model"),
    ],
)
def test_a_broken_file_is_refused(tmp_path, text, message):
    (tmp_path / "a.yaml").write_text(text, encoding="utf-8")
    with pytest.raises(DistillError, match=message):
        load_recipe(tmp_path / "a.yaml")


@pytest.mark.parametrize(
    ("arguments", "status"), [("--help", 0), ("run quickstart loss.name=k", 2), ("run quikstart", 2)]
)
def test_help_and_refusals_come_before_torch_is_imported(arguments, status):
    command = [sys.executable, "-X", "importtime", "-m", "distill", *arguments.split()]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == status and "distill.recipe" in done.stderr
    assert "torch" not in done.stderr and "Traceback" not in done.stderr


def test_the_manual_lists_the_keys_of_the_schema():
    reference = runpy.run_path(str(Path(__file__).parent.parent / "docs/reference.py"))
    assert reference["PAGE"].read_text(encoding="utf-8") == reference["page"](), "run python docs/reference.py"


def test_template_arguments_are_typed_unless_they_are_quoted(tmp_path):
    written = "{enable_thinking: false, think: No, budget: 64, id: 007, word: 'false', tags: [on, 0.5], none: null}"
    meant = {"enable_thinking": False, "think": False, "budget": 64, "id": "007", "word": "false"}
    meant |= {"tags": [True, 0.5], "none": None}
    (tmp_path / "a.yaml").write_text(f"target:\n  model: m\n  template_args: {written}")
    assert load_recipe(tmp_path / "a.yaml").target.template_args == meant
    assert load_recipe("quickstart", [f"target.template_args={written}"]).target.template_args == meant
    changed = load_recipe(tmp_path / "a.yaml", ["target.template_args.enable_thinking=True"])
    assert changed.target.template_args == meant | {"enable_thinking": True}
    (tmp_path / "b.yaml").write_text(yaml.safe_dump(changed.model_dump()))  # as a run writes it
    assert load_recipe(tmp_path / "b.yaml") == changed


def test_sources_columns_and_text_that_looks_like_yaml():
    overrides = ["data.source={a.jsonl: 3, b/*.csv: 1}", "data.columns.prompt=Body", "target.system=[1] Be: brief"]
    recipe = load_recipe("quickstart", overrides)
    assert (recipe.data.source, recipe.data.columns) == ({"a.jsonl": 3, "b/*.csv": 1}, {"prompt": ["Body"]})
    assert recipe.eval.columns == recipe.data.columns
    assert load_recipe("quickstart", [*overrides, "eval.columns.prompt=q"]).eval.columns == {"prompt": ["q"]}
    assert recipe.target.system == "[1] Be: brief"
    assert load_recipe("quickstart", ["data.source=[a, b]"]).data.source == ["a", "b"]
