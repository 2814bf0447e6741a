"""The quickstart's target, from the hub. These skip where it cannot be downloaded."""

import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM

import distill

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def model():
    try:
        return AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    except OSError as error:
        pytest.skip(f"{NAME} is not available: {error}")


def test_greedy_output_and_teacher_logits_equal_the_models_own(model):
    speculator = distill.load("ngram", NAME, dtype="float32", temperature=0)
    target, chat = speculator.target, [{"role": "user", "content": "Repeat: the cat sat on the mat, the cat sat."}]
    prompt = target.tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    completion = speculator.generate(chat, max_new_tokens=16)
    assert completion.token_ids == tiny.plain_greedy(model, prompt, 16, target.stop_tokens)
    assert completion.accepted > 0
    with torch.no_grad():
        tokens = torch.tensor([prompt])
        torch.testing.assert_close(target.head(target.states(tokens).final), model(tokens).logits, atol=1e-3, rtol=0)
