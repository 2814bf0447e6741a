"""A short timing of this machine, on a few random layers as wide and as busy as the target's."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from distill.planning.job import Outline
from distill.sampling import Chance, Sampler
from distill.target.cache import SlotCache
from distill.target.head import Head
from distill.target.linear import pack_linears
from distill.target.model import LanguageModel, attention_shape

MOST_WEIGHTS = {"cpu": 40_000_000, "cuda": 800_000_000}  # of the stand-in, which has one layer at least
HEAD_ROWS = 8192
PASS_TOKENS = {"cpu": 256, "cuda": 4096}


@dataclass(frozen=True)
class Pace:
    """In seconds."""

    step: float  # of decoding, for the whole batch
    single: float  # the same at batch 1
    token: float  # of a pass over known text
    product: float  # of one multiplication and addition in large matrices

    @classmethod
    @torch.no_grad()
    def of(cls, target: Outline, device: torch.device, dtype: torch.dtype, rows: int, context: int) -> "Pace":
        (heads, kv_heads, d), width, layer = attention_shape(target.config), target.width, target.active / target.layers
        layers = max(1, min(target.layers, int(MOST_WEIGHTS[device.type] // layer)))
        inner = max(8, int(layer / width - 2 * d * (heads + kv_heads)) // 24 * 8)
        config = LlamaConfig(vocab_size=64, hidden_size=width, intermediate_size=inner, num_hidden_layers=layers,
                             num_attention_heads=1, head_dim=d)  # fmt: skip
        config.num_attention_heads, config.num_key_value_heads = heads, kv_heads  # Llama's own check is stricter
        with device:
            model = AutoModelForCausalLM.from_config(config, dtype=dtype).requires_grad_(False)
            head, square = Head(torch.randn(HEAD_ROWS, width, dtype=dtype)), torch.randn(1024, 1024, dtype=dtype)
            logits = torch.randn(rows, target.config.vocab_size, dtype=dtype)
            tokens = torch.zeros(rows, PASS_TOKENS[device.type], dtype=torch.long)
        pack_linears(model, keep=model.get_output_embeddings())
        stand_in, scale, chance = LanguageModel(model), target.layers / layers, Chance(0, device)
        cache = SlotCache(rows, context + 1, device)
        cache.length += context

        def seconds(work: Callable[[], object]) -> float:
            times: list[float] = []
            while len(times) < 3 or (len(times) < 9 and sum(times) < 0.3):
                began = time.perf_counter()
                work()
                if device.type == "cuda":
                    torch.cuda.synchronize()
                times.append(time.perf_counter() - began)
            return sum(times[1:]) / len(times[1:])  # the first warms up

        def step(count: int) -> float:
            body = seconds(lambda: stand_in.extend(cache, slice(0, count), tokens[:count, :1]))
            top = seconds(lambda: head(head.weight[:count])) * logits.shape[1] / HEAD_ROWS
            return scale * body + top + seconds(lambda: Sampler().sample(logits[:count], chance))

        token = scale * seconds(lambda: stand_in.states(tokens[:1])) / tokens.shape[1]
        return cls(step(rows), step(1), token, seconds(lambda: [square @ square for _ in range(4)]) / 4 / 1024**3)
