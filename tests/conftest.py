import json
import os
import tempfile

ASSETS = tempfile.TemporaryDirectory()  # what the tests measure is not kept
os.environ["HF_ASSETS_CACHE"] = ASSETS.name

import pytest
import tiny
import torch

THREADS = torch.get_num_threads()
torch.set_num_threads(1)  # tiny models gain nothing from more


@pytest.fixture(scope="session")
def target_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("target")
    tiny.model().save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture
def recipe(tmp_path, target_folder, monkeypatch):
    """A whole run that takes a second or two, in a folder of its own."""
    monkeypatch.chdir(tmp_path)
    for name, count in (("train", 40), ("eval", 4)):
        rows = [json.dumps({"prompt": f"{name} {i * 37}"}) for i in range(count)]
        (tmp_path / f"{name}.jsonl").write_text("\n".join(rows))
    path = tmp_path / "tiny.yaml"
    path.write_text(f"""
        target: {{model: {target_folder}, dtype: float32}}
        sampling: {{temperature: 0.7}}
        data: {{source: train.jsonl, max_new_tokens: 16, batch_size: 8, validation: 0.1}}
        train: {{steps: 6, batch_tokens: 64, validations: 2}}
        eval: {{prompts: eval.jsonl, max_new_tokens: 12}}
    """)
    return path


def pytest_runtest_setup(item):
    torch.manual_seed(0)  # workers take the tests in any order
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
