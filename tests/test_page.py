"""report.html in a real browser, and the same report on the terminal."""

import json
import os
import shutil

import pytest
import tiny
import torch
import yaml

from distill.cli.printing import print_report
from distill.decoding.loop import Decoder
from distill.evaluation.page import read_report, read_run, run_of, write_report
from distill.evaluation.report import build_report
from distill.evaluation.tables import comparison
from distill.sampling import Sampler
from distill.settings import EvalSettings

HOSTILE = [
    "<script>window.hit = 1</script><img src=probe.png onerror='window.hit = 1'>",
    "</style></svg></title></pre><link rel=stylesheet href=probe.css>{{ 7 * 7 }} &amp;",
]
CATEGORIES = ["</text><b id=in>", r"$\frac{$ $x^$", "_数学 [red]\x1b[2J"]
QUIET = "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update"
FIRST_RELEASE = """accepted_length accepted_length_ci acceptance_by_depth accepted rounds tokens prompts by_prompt
    categories round_seconds speedup ngram plain_step_seconds format drafter target dtype sampling draft_tokens drafts
    verification suite suite_digest max_new_tokens seed hardware versions method"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, target = tmp_path_factory.mktemp("run"), tiny.target()
    rows = [{"prompt": HOSTILE[i % 2][: 99 - 22 * i], "category": CATEGORIES[i % 3]} for i in range(4)]
    (folder / "prompts.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (folder / "recipe.yaml").write_text(yaml.safe_dump({"output": HOSTILE[1]}))
    steps = [{"step": step, "loss": 1 / step, "accepted_length": 1 + step / 9} for step in (1, 2, 3)]
    (folder / "metrics.jsonl").write_text("\n".join(map(json.dumps, steps)))
    drafter = tiny.drafter("standalone", target, noise=0.03).freeze(torch.float32)
    settings = EvalSettings(prompts=str(folder / "prompts.jsonl"), max_new_tokens=16, batch_size=2, quote=True)
    report = build_report(HOSTILE[1], Decoder(target, Sampler(0), set(), drafter), target, settings, 0)
    report["samples"][0]["pieces"] += [[kind, HOSTILE[0]] for kind in ("accepted", "rejected", "target")]
    server = {"engine": "llama.cpp", "tokens_per_second": 12.5, "notes": [HOSTILE[0]]}
    report["endpoint"] = {key: x for key, x in report["ngram"].items() if "speedup" not in key} | server
    write_report(report, folder, run=folder)
    return folder


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs chromium on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET.split())


def opened(browser, folder, **options):
    """Without the page's own policy, which would hide a fault in its escaping."""
    page, requests = browser.new_page(bypass_csp=True, offline=True, **options), []
    page.on("request", lambda request: requests.append(request.url))
    page.goto((folder / "report.html").as_uri())
    return page, requests


@pytest.mark.slow
def test_the_users_text_stays_text_and_nothing_is_fetched(browser, folder):
    (page, requests), report = opened(browser, folder), read_report(folder)
    assert requests == [(folder / "report.html").as_uri()]
    assert page.evaluate("window.hit") is None and not page.locator("script, img, #in, link[rel=stylesheet]").count()
    assert page.title() == f"{HOSTILE[1]} for tiny" and HOSTILE[1] in page.locator("pre").text_content()
    assert page.locator(".prompt").all_text_contents() == [sample["prompt"] for sample in report["samples"]]
    assert {*CATEGORIES[:2]} < {*page.get_by_role("img", name="By category").locator("text").all_text_contents()}
    for kind in ("accepted", "rejected", "target"):
        assert HOSTILE[0] in page.locator(f".reply .{kind}").all_text_contents()


@pytest.mark.slow
@pytest.mark.parametrize(("width", "scheme"), [(1200, "light"), (340, "dark")])
def test_the_page_shows_the_report_verdict_first(browser, folder, width, scheme):
    page, _ = opened(browser, folder, viewport={"width": width, "height": 700}, color_scheme=scheme)
    report = read_report(folder)
    assert page.locator("main > :first-child p").inner_text() == report["verdict"]["text"]
    assert page.evaluate("document.documentElement.scrollWidth") == width
    assert page.locator(".tiles b").first.inner_text() == f"{report['accepted_length']:.2f}"
    assert page.locator("#batches tbody th").all_inner_texts() == ["1", "2"]
    assert "llama.cpp server" in page.locator("#overview thead").inner_text()
    boxes = [chart.bounding_box() for chart in page.locator("svg").all()]
    assert len(boxes) == 7 and all(box["width"] > 250 and box["height"] > 150 for box in boxes)

    def brightness(selector, of):
        colour = page.locator(selector).first.evaluate(f"element => getComputedStyle(element).{of}")
        return sum(json.loads(f"[{colour[4:-1]}]")) / 3

    card = brightness(".card", "backgroundColor")
    assert (card > 128) == (scheme == "light") and abs(brightness("svg text", "fill") - card) > 120
    assert page.locator(".reply .rejected:visible").count()
    page.get_by_label("Show rejected tokens").uncheck()
    assert not page.locator(".reply .rejected:visible").count()


def test_the_terminal_ends_with_the_verdict_and_obeys_no_category(folder, capsys):
    print_report(report := read_report(folder))
    shown = " ".join(capsys.readouterr().out.split())
    assert shown.endswith(report["verdict"]["text"]) and "12.5 tokens/s" in shown
    assert "[red]" in shown and "\x1b" not in shown


def test_a_report_of_the_first_release_is_compared_and_a_replayed_one_has_a_page(folder, tmp_path):
    report = read_report(folder)
    old = {key: report[key] for key in FIRST_RELEASE.split()}
    (tmp_path / "report.json").write_text(json.dumps(old))
    sheet = comparison("ab", [read_report(tmp_path), report])
    assert sheet.rows[1][2] == "+0.00 [+0.00, +0.00]" and not sheet.note
    replayed = {key: value for key, value in old.items() if key not in ("ngram", "categories")} | {"speedup": None}
    write_report(replayed | {key: report[key] for key in ("shape", "precision")}, tmp_path)
    assert "no timings" in (tmp_path / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("key", ["target_weights", "chat_digest", "verification", "hardware"])
def test_a_comparison_names_the_conditions_that_differ(folder, key):
    report = read_report(folder)
    assert "Not like for like" in comparison("ab", [report, report | {key: "another"}]).note


def test_the_curve_survives_a_crash_and_belongs_to_a_runs_drafter_only(tmp_path):
    rows = [{"step": step, "loss": 1.0} for step in range(1000)] + [{"step": 1000, "loss": float("nan")}]
    (tmp_path / "metrics.jsonl").write_text("\n".join(map(json.dumps, rows)) + '\n{"step": 10')
    loss = read_run(tmp_path)["loss"]
    assert len(loss) <= 401 and (loss[0][0], loss[-1][0]) == (0, 999)
    assert run_of(str(tmp_path / "drafter")) is None
    (tmp_path / "run.json").touch()
    assert run_of(f"{tmp_path}/drafter/") == tmp_path and run_of(str(tmp_path / "other")) is None
