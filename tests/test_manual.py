"""The manual, held against the product: its snippets are taken out of the Markdown and run.

The names of models are folders here, with tiny random ones in them, and budgets are cut. All else runs as written.
"""

import __future__

import gc
import inspect
import json
import re
import runpy
import shlex
import sys
from contextlib import ExitStack, redirect_stdout
from functools import cache
from pathlib import Path

import huggingface_hub.constants
import llama
import published
import pytest
import tiny
import torch
from markdown_it import MarkdownIt
from processes import ROOT, Group, command
from test_objectives import A, D, V, case
from typer.main import get_command

import distill
from distill.cli import app
from distill.decoding import tuning
from distill.objectives import formulas
from distill.objectives.fused import Objective
from distill.recipe import BUDGETS, Recipe, fields, load_recipe
from distill.sampling import Sampler

PAGES = ["README.md", "CHANGELOG.md", "data/README.md", *sorted(f"docs/{p.name}" for p in ROOT.glob("docs/*.md"))]
BENCHMARK = "takes minutes to hours on real models, and rewrites a recorded result"
NOT_RUN = {  # how a command begins, and why it is only parsed
    "source .venv/bin/activate": "the tests run in it",
    "./launch.sh install": "installs packages; test_launch.py runs it with a stand-in for pip",
    "pip install": "installs packages; test_package.py does so from the wheel and from a git URL",
    "pip wheel": "test_package.py builds the wheel",
    "tests/llama.sh": "builds llama.cpp; .ci/run calls it",
    "vllm serve": "needs vLLM and a GPU; a llama-server answers in its place",
    "python eval/peers/gpu.py": "needs a GPU",
    "python eval/ablation.py": BENCHMARK,
    "python eval/decoding.py": BENCHMARK,
    "python eval/llama_server.py": BENCHMARK,
    "python eval/quantized.py": BENCHMARK,
    "python eval/shapes.py": BENCHMARK,
    "python eval/standalone.py": BENCHMARK,
    "python eval/peers/corpus.py": BENCHMARK,
    "python eval/peers/race.py": BENCHMARK,
    "python eval/peers/states.py": BENCHMARK,
    "python eval/peers/steps.py": BENCHMARK,
}
QUICK = ["README.md", "docs/architecture.md", "docs/python.md"]  # following the other pages is slow
SMALL_RUN = "data.tokens=300 data.max_new_tokens=12 data.batch_size=16 train.steps=3 train.validations=1 eval.limit=2"
SMALL_RUN += " train.validation_examples=4 eval.max_new_tokens=6 eval.batch_size=1 target.dtype=float32"
SMALL = {
    **dict.fromkeys(["run", "train", "generate", "plan"], SMALL_RUN.split()),
    "eval": ["--limit", "2", "--max-new-tokens", "6", "--batch-size", "1"],
    "complete": ["--max-new-tokens", "6"],
}
MODELS = [f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M")] + ["Qwen/Qwen3-8B", "my-org/my-model"]
COMMANDS = get_command(app).commands


@cache
def parsed(page):
    return MarkdownIt().enable("table").parse((ROOT / page).read_text(encoding="utf-8"))


def inline(page, kind):
    return [child for token in parsed(page) for child in token.children or () if child.type == kind]


def snippets(page):
    """`(language, text)` of each block, or of each command in a shell's block. An indented block is a shell's."""
    for token in parsed(page):
        if token.type == "code_block" or (token.type == "fence" and token.info == "sh"):
            for line in re.split(r"\n| && ", token.content.replace("\\\n", " ")):
                if line := re.sub(r"(^|\s)#.*| &$|\.venv/bin/(?=python)", "", line).strip():
                    yield "sh", line
        elif token.type == "fence":
            yield token.info, token.content


def shell(page):
    return [text for language, text in snippets(page) if language == "sh"]


def excused(line):
    return next((start for start in NOT_RUN if line.startswith(start)), None)


def shrunk(overrides, small=SMALL["run"]):
    budgets = [f"{section}.{key}" for section, keys in BUDGETS.items() for key in keys]
    return [*(word for word in overrides if word.partition("=")[0] not in budgets), *small]


def call(*arguments):
    """`distill ARGUMENTS`, with small budgets."""
    name, *rest = arguments
    if SMALL.get(name) == SMALL["run"]:  # the budgets that are cut must be valid too
        load_recipe(rest[0], [word for word in rest[1:] if "=" in word])
    with pytest.raises(SystemExit) as exit:
        command(name, *shrunk(rest, SMALL.get(name, [])))
    assert exit.value.code == 0, f"distill {shlex.join(arguments)}"


def add_to_module(text, monkeypatch):
    """Runs a snippet as if it ended the file that its first line names."""
    assert ROOT / text.partition("\n")[0].removeprefix("# ") == Path(formulas.__file__)
    for name in re.findall(r"^def (\w+)", text, re.MULTILINE):
        assert name not in formulas.OBJECTIVES
        monkeypatch.setitem(formulas.OBJECTIVES, name, None)  # so that it is taken out again
    exec(compile(text, formulas.__file__, "exec", __future__.annotations.compiler_flag), dict(vars(formulas)))


class Reader(ExitStack):
    """Follows a page from its top."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.monkeypatch, self.names, self.server = monkeypatch, {}, None

    def follow(self, page):
        for language, text in snippets(page):
            print(f"{page}: {text}")
            match language:
                case "sh" if excused(text):
                    pass
                case "sh":
                    self.type(shlex.split(re.sub(r"http://\S+", self.url, text)))
                case "yaml":  # a recipe, under the name in its first line
                    name = text.partition("\n")[0].removeprefix("# ")
                    assert any(name in line.split() for line in shell(page)), f"no command runs {name}"
                    Path(name).write_text(text)
                case "python" if text.startswith("# distill/"):
                    add_to_module(text, self.monkeypatch)
                case "python":
                    exec(text, self.names)
                case _:
                    assert language == "text" and "──" in text, "neither a snippet that can be run nor a diagram"

    def type(self, words):
        match words:
            case ["distill", *arguments]:
                call(*arguments)
            case ["./launch.sh", *arguments]:  # test_commands.py runs the launcher itself
                call("run", *arguments)
            case [strategy, processes, "./launch.sh", *arguments] if processes.startswith("PROCESSES="):
                self.spread(strategy.removeprefix("STRATEGY="), "run", *arguments)
            case ["accelerate", "launch", "--config_file", config, "--num_processes", _, "-m", "distill", *arguments]:
                assert (ROOT / config).is_file()
                self.spread(Path(config).stem, *arguments)
            case ["llama-server", *arguments]:
                self.server = self.enter_context(llama.serving(*arguments))
            case ["python", "eval/spec_bench.py" as script, source, ">", out]:
                sys.argv = [script, source]
                with Path(out).open("w") as file, redirect_stdout(file):
                    runpy.run_path(str(ROOT / script), run_name="__main__")
                assert len(Path(out).read_text().splitlines()) == 1
            case _:
                pytest.fail(f"Teach this test to run `{shlex.join(words)}`, or give the reason in NOT_RUN.")

    def spread(self, config, name, *arguments):
        group = Group(command, name, *shrunk(arguments), config=config, size=2)
        assert group.wait() == [0, 0], group.said()

    def url(self, _):
        """Of the server that the page has started, or else of a plain one for the quickstart's target."""
        if not self.server:
            self.server = self.enter_context(llama.serving("-m", llama.target_gguf(MODELS[0], Path("plain.gguf"))))
        return self.server.url


def write_rows(name, rows):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """What the manual's reader has: models, data, and the quickstart's run. All pages share it, as they would."""
    from peft import LoraConfig, get_peft_model

    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("manual"))
        patch.setattr(sys, "argv", [])
        patch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
        patch.setenv("WANDB_MODE", "offline")
        for name, budget in {"PROMPTS": 2, "REPLY_TOKENS": 6, "TIMED_ROUNDS": 2}.items():
            patch.setattr(tuning, name, budget)
        Path("recipes").symlink_to(ROOT / "recipes")
        for name in MODELS:
            tiny.model(num_hidden_layers=8 if name == "my-org/my-model" else 4).save_pretrained(name)
            tiny.tokenizer().save_pretrained(name)
        published.write(Path("their-org/drafter"), "specforge")
        published.write_target(Path("my-org/model-with-mtp"), "deepseek_v3")
        lora = LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
        get_peft_model(tiny.model(num_hidden_layers=8), lora).save_pretrained("my-org/my-lora")
        chats = [
            [{"role": "user", "content": f"{i * 37}?"}, {"role": "assistant", "content": "No."}] for i in range(40)
        ]
        for name in ("chats.jsonl", "mlabonne/open-perfectblend/train.jsonl"):
            write_rows(name, [{"messages": chat} for chat in chats])
        write_rows("my-prompts.jsonl", [{"prompt": "Hello"}, {"prompt": "Why?"}])
        for split, count in (("train", 40), ("test", 2)):
            write_rows(f"gsm8k-{split}.jsonl", [{"question": f"{split} {i}", "answer": "1"} for i in range(count)])
        write_rows("questions.jsonl", [{"category": kind, "turns": ["Hi"]} for kind in ("writing", "rag")])
        Path("tickets.csv").write_text("prompt\nIt broke.\nIt is slow.\n")
        call("run", "quickstart")
        whole = distill.run
        patch.setattr(distill, "run", lambda recipe, overrides=(): whole(recipe, shrunk(overrides)))
        gc.freeze()  # each run collects between its stages, which would walk all imported modules
        yield
        gc.unfreeze()


@pytest.mark.parametrize(
    "page",
    [page if page in QUICK else pytest.param(page, marks=pytest.mark.slow) for page in PAGES if any(snippets(page))],
)
def test_a_page_can_be_followed(folder, monkeypatch, page):
    with Reader(monkeypatch) as reader:
        reader.follow(page)


@pytest.fixture
def hellinger(monkeypatch):
    (text,) = [text for language, text in snippets("docs/architecture.md") if language == "python"]
    add_to_module(text, monkeypatch)


@pytest.mark.parametrize("sampler", [Sampler(0.7), Sampler(1.0, top_k=2)])
@pytest.mark.parametrize("reduced", [False, True], ids=["full", "reduced"])
def test_the_worked_objective_has_the_value_and_gradient_of_its_formula(hellinger, reduced, sampler):
    rows, labels, columns = case(reduced, sampler)
    value, _ = Objective({"hellinger": 1}, sampler)(rows, labels, columns)

    logits = (rows.hidden @ columns.student.weight.T + rows.extra @ rows.extra_weight.T).double()
    root_q = (logits / sampler.temperature).softmax(-1).sqrt()
    root_q = torch.zeros(A, D, V).double().index_copy(2, columns.ids, root_q) if reduced else root_q
    root_p = sampler.probs(columns.teacher(labels.final))[labels.position].double().sqrt()
    expected = ((root_p - root_q).square().sum(-1) / 2 * labels.valid).sum() / D
    assert value.item() == pytest.approx(expected.item(), rel=1e-5)
    leaves = rows.hidden, rows.extra, rows.extra_weight
    ours, plain = (torch.autograd.grad(loss, leaves) for loss in (value, expected))
    torch.testing.assert_close(ours, plain, atol=1e-6, rtol=1e-4)


def test_the_worked_objective_trains_a_drafter(hellinger, recipe):
    keys = "loss.name=hellinger", "drafter.start=random", "train.steps=40", "train.validations=4"
    with pytest.raises(SystemExit, match=r"^0$"):
        command("train", recipe, *keys, "decoding.drafts=sampled")
    records = [json.loads(line) for line in Path("runs/tiny/metrics.jsonl").read_text().splitlines()]
    losses, lengths = ([record[key] for record in records if key in record] for key in ("loss", "accepted_length"))
    assert 0 < losses[-1] < losses[0] < 1 and lengths[-1] > lengths[0]


def check_command(line):
    """Without running it: the script or the recipe exists, and knows the flags and keys."""
    words = shlex.split(line)
    flags = {word.strip("[]") for word in words if word.lstrip("[").startswith("--")}
    match words:
        case ["distill", name, *_]:
            assert flags <= {flag for option in COMMANDS[name].params for flag in option.opts + option.secondary_opts}
        case ["./launch.sh", "install", *extras]:
            assert all(f"\n{extra} = [" in (ROOT / "pyproject.toml").read_text() for extra in extras)
        case ["./launch.sh", "test" | "check" | "gpu" as name, *_]:
            assert f"\n  {name})" in (ROOT / "launch.sh").read_text()
        case ["./launch.sh", recipe, *overrides] if not recipe.isupper():
            load_recipe(recipe, overrides)
        case ["python", script, *_]:
            sources = (ROOT / script).read_text() + (ROOT / "eval/peers/common.py").read_text() * ("/peers/" in script)
            assert all(f'"{flag}"' in sources for flag in flags)
        case [script] if "/" in script:
            assert (ROOT / script).is_file()


def test_what_is_not_run_is_parsed_and_no_excuse_is_left_over():
    lines = [line for page in PAGES for line in shell(page) if excused(line)]
    assert set(map(excused, lines)) == set(NOT_RUN)
    for line in lines:
        check_command(line)


def test_a_snippet_that_is_unknown_or_wrong_fails(folder, monkeypatch, tmp_path):
    wrong = ["    make all", "```bash\nls\n```", "```sh\ndistill compare --no-such\n```", "```yaml\nseed: 1\n```"]
    for number, text in enumerate(wrong):
        (page := tmp_path / f"{number}.md").write_text(text)
        with pytest.raises((AssertionError, pytest.fail.Exception)):
            Reader(monkeypatch).follow(page)


@pytest.mark.parametrize("page", [page for page in PAGES if page != "CHANGELOG.md"])  # which names what is gone
def test_the_commands_keys_flags_and_paths_in_the_text_exist(page):
    flags = {flag for one in COMMANDS.values() for option in one.params for flag in option.opts + option.secondary_opts}
    flags |= {
        "--num_processes",
        "--num_cpu_threads_per_process",
        "--cpu",
        "--rehearse",
        "--peers",
    }  # accelerate's; gpu.py's
    sections = "|".join({key.partition(".")[0] for key in fields(Recipe) if "." in key})
    for text in (token.content for token in inline(page, "code_inline")):
        if re.match(r"distill |\./launch\.sh |python ", text):
            check_command(text)
        elif key := re.match(rf"({sections})\.(?!gguf)\w+", text):
            assert key[0] in fields(Recipe), text
        elif flag := re.match(r"--[\w-]+", text):
            assert flag[0] in flags, text
        elif re.fullmatch(r"(tests|eval|recipes|docs|data)/[\w./-]+|[\w/]+\.py", text):
            assert any(ROOT.glob(text)) or any(ROOT.glob(f"distill/{text}")) or any(ROOT.glob(f"eval/**/{text}")), text


def test_the_python_page_has_the_real_signatures():
    stated = [re.fullmatch(r"(\.?)(\w+)\((.+)\)", token.content) for token in inline("docs/python.md", "code_inline")]
    calls = [found.groups() for found in stated if found]
    assert len(calls) == 6
    for dot, name, written in calls:
        real = inspect.signature(getattr(distill.Speculator if dot else distill, name)).parameters.values()
        shown = inspect.signature(eval(f"lambda {'self, ' * bool(dot)}{written}: None")).parameters.values()
        real, shown = ([(p.kind == p.VAR_KEYWORD or p.name, p.default) for p in side] for side in (real, shown))
        assert shown == real


def anchors(page):
    """As GitHub derives them from the headings."""
    tokens = parsed(page)
    titles = [tokens[at + 1].content for at, token in enumerate(tokens) if token.type == "heading_open"]
    return [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


def links(page):
    """`(file, anchor)` of those that stay in the repository."""
    for address in (token.attrs["href"] for token in inline(page, "link_open")):
        if "://" not in address:
            path, _, anchor = address.partition("#")
            yield ((ROOT / page).parent / path if path else ROOT / page).resolve(), anchor


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for path, anchor in links(page):
        assert path.exists() and (not anchor or anchor in anchors(path)), f"{path}#{anchor}"


def test_the_pictures_exist():
    paths = [(ROOT / page).parent / token.attrs["src"] for page in PAGES for token in inline(page, "image")]
    assert paths and [path for path in paths if not path.is_file()] == []


def test_the_readme_lists_every_page():
    assert set(ROOT.resolve().glob("docs/*.md")) <= {path for path, _ in links("README.md")}
