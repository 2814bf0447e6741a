"""Drafting as engines do it, from an export's files alone, on transformers' own Llama and Qwen3 parts."""

import json

import torch
from safetensors.torch import load_file
from torch.nn.functional import rms_norm, scaled_dot_product_attention, silu
from transformers import AutoConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding, apply_rotary_pos_emb


class Engine:
    def __init__(self, folder, target, name):
        self.raw, self.config = json.loads((folder / "config.json").read_text()), AutoConfig.from_pretrained(folder)
        self.weights, self.used = load_file(folder / "model.safetensors"), {"t2d"}
        self.target, self.name, self.embed = target, name, target.get_input_embeddings()

    def taps(self):
        """Indices into transformers' `hidden_states`."""
        key = "eagle_aux_hidden_state_layer_ids"
        if "dflash_config" in self.raw:
            return [layer + 1 for layer in self.raw["dflash_config"]["target_layer_ids"]]
        return self.raw[key] if self.name == "vllm" else [layer + 1 for layer in self.raw["eagle_config"][key]]

    @torch.no_grad()
    def draft(self, tokens, depth):
        """Greedy drafts after `tokens`, whose last is the anchor, and their logits."""
        hidden = self.target(torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states
        fused = self.linear("fc", torch.cat([hidden[j][0] for j in self.taps()], -1))
        drafted, logits = [], []
        propose = self.block if "dflash_config" in self.raw else self.eagle
        for row in propose(fused, tokens, drafted, depth):
            column = int(row.argmax())
            drafted.append(column + (int(self.weight("d2t")[column]) if "d2t" in self.weights else 0))
            logits.append(row)
        return drafted, torch.stack(logits)

    def eagle(self, g, tokens, drafted, depth):
        for _ in range(depth):
            embedded = self.embed(torch.tensor(tokens[1:] + drafted))
            u = torch.cat([self.norm("midlayer.input_layernorm", embedded), self.norm("midlayer.hidden_norm", g)], -1)
            h = self.layer("midlayer", g, u, causal=True)[-1:]
            yield self.linear("lm_head", self.norm("norm", h))[0]
            g = torch.cat([g, h])

    def block(self, fused, tokens, drafted, depth):
        idle = 0 if self.raw.get("sample_from_anchor") else 1
        assert depth + idle <= self.raw["block_size"]
        c, mask = self.norm("hidden_norm", fused), self.raw["dflash_config"]["mask_token_id"]
        x = self.embed(torch.tensor([tokens[-1]] + [mask] * (depth + idle - 1)))
        for name in (f"layers.{i}" for i in range(self.config.num_hidden_layers)):
            x = self.layer(name, x, torch.cat([c, self.norm(f"{name}.input_layernorm", x)]), self.raw["is_causal"])
        for z in self.norm("norm", x)[idle:]:
            logits = self.linear("lm_head", z) if "d2t" in self.weights else self.target.lm_head(z)
            if self.raw.get("markov_rank"):
                m = self.weight("markov_head.markov_w1.weight")[(tokens + drafted)[-1]]
                logits = logits + self.linear("markov_head.markov_w2", m)
                self.confidence = self.linear("confidence_head.proj", torch.cat([z, m])) + self.weight(
                    "confidence_head.proj.bias"
                )
            yield logits

    def layer(self, name, residual, u, causal):
        """The last rows of `u` are the queries, one for each row of `residual`."""
        q, k, v = (
            self.linear(f"{name}.self_attn.{x}_proj", u).view(1, len(u), -1, self.config.head_dim) for x in "qkv"
        )
        if self.config.model_type == "qwen3":
            q, k = self.norm(f"{name}.self_attn.q_norm", q), self.norm(f"{name}.self_attn.k_norm", k)
        q, k = apply_rotary_pos_emb(
            q, k, *LlamaRotaryEmbedding(self.config)(u, torch.arange(len(u))[None]), unsqueeze_dim=2
        )
        seen = scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), is_causal=causal, enable_gqa=True)
        a = residual + self.linear(f"{name}.self_attn.o_proj", seen[0].transpose(0, 1).flatten(1)[-len(residual) :])
        x = self.norm(f"{name}.post_attention_layernorm", a)
        return a + self.linear(
            f"{name}.mlp.down_proj",
            silu(self.linear(f"{name}.mlp.gate_proj", x)) * self.linear(f"{name}.mlp.up_proj", x),
        )

    def linear(self, name, x):
        return x @ self.weight(f"{name}.weight").T

    def norm(self, name, x):
        return rms_norm(x, x.shape[-1:], self.weight(f"{name}.weight"), self.config.rms_norm_eps)

    def weight(self, name):
        self.used.add(name)
        return self.weights[name] if name == "d2t" else self.weights[name].float()
