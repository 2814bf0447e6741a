"""Tiny random models with randomised norm weights, and drafters for them."""

from functools import cache

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from distill.corpus.batches import possible_anchors
from distill.corpus.states import OnlineStates
from distill.corpus.store import Example
from distill.decoding.loop import Decoder
from distill.drafters import family_class
from distill.drafters.standalone import Standalone
from distill.sampling import Chance, Sampler
from distill.settings import DrafterSettings
from distill.target.loading import Target
from distill.training.vocabulary import draw_sample

FAMILIES = ["eagle3", "dflash", "dspark", "standalone"]
WINDOWED = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
ARCHITECTURES = {
    "llama": {},
    "qwen3": {"tie_word_embeddings": True},
    "mistral": {"sliding_window": 4},
    "gemma2": {**WINDOWED, "final_logit_softcapping": 3.0, "attn_logit_softcapping": 5.0},
    "gemma3_text": WINDOWED,
    "granite": {"logits_scaling": 3.0, "embedding_multiplier": 2.0},
    "cohere": {"logit_scale": 0.25},
    "phi": {},  # its head has a bias
    "gpt2": {},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "gpt_oss": {**WINDOWED, "num_local_experts": 4, "num_experts_per_tok": 2},
    "deepseek_v3": {
        **{"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1, "moe_intermediate_size": 16},
        **{"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8},
        **{"first_k_dense_replace": 1, "num_key_value_heads": 4},
    },
    "gemma3": WINDOWED,  # the vision-language checkpoint
    "qwen3_5_text": {
        "layer_types": ["linear_attention", "full_attention"] * 2,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
    },
}
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role[0] }}:{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>a:{% endif %}"
)


def tokenizer(swapped=False):
    """One token per byte, after `<s>` and `</s>`."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet(), reverse=swapped)
    backend = Tokenizer(models.BPE({token: i for i, token in enumerate(["<s>", "</s>", *alphabet])}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE)


def model(architecture="llama", seed=0, spread=0.15, **options):
    shape = {
        "vocab_size": 258,
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "max_position_embeddings": 1024,
        "bos_token_id": 0,
        "eos_token_id": 1,
        "pad_token_id": None,
    }
    torch.manual_seed(seed)
    shape |= ARCHITECTURES[architecture] | options
    if architecture == "gemma3":
        vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
        shape = {"text_config": shape, "vision_config": vision | {"image_size": 28}, "mm_tokens_per_image": 4}
    made = AutoModelForCausalLM.from_config(AutoConfig.for_model(architecture, **shape))
    for name, parameter in made.named_parameters():
        if parameter.ndim == 1:
            parameter.data += 0.2 * torch.randn_like(parameter)
        else:
            parameter.data.normal_(0, 3 * spread if "embed" in name or "lm_head" in name else spread)
    return made.eval()


@cache
def target(architecture="llama", **options):
    return Target(model(architecture, **options), tokenizer(), "tiny")


def prompts(count, vocabulary=258, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(vocabulary, (2 + 5 * i % 11,), generator=generator).tolist() for i in range(count)]


def examples(of, sampler, count=6, limit=14, seed=0):
    starts, limits = prompts(count, len(of.head), seed), [limit - i % 4 for i in range(count)]
    replies = Decoder(of, sampler, set(), batch_size=64).generate(starts, limits, chance(seed, of.device))
    return [Example.of(reply.prompt, reply.tokens, reply.index) for reply in replies]


def chance(seed=0, device="cpu"):
    return Chance(seed, torch.device(device))


def drafter(family, of, depth=3, vocabulary=None, noise=0.05, **settings):
    """A new drafter, disturbed so that no weight is zero or one."""
    if family == "standalone":
        made = Standalone(model(vocab_size=len(of.head)), of)
    else:
        kind, chosen = family_class(family), DrafterSettings(**settings)
        source, mass = (
            OnlineStates(of, kind.choose_taps(of, chosen)),
            torch.ones(len(of.head), device=of.device) / len(of.head),
        )
        torch.manual_seed(1)
        made = kind.create(of, chosen, depth, lambda: draw_sample(examples(of, Sampler(), 32), source, mass))
    for parameter in made.parameters():
        if parameter.requires_grad:
            parameter.data += noise * torch.randn_like(parameter) * (parameter.std(correction=0) + 0.1)
    if vocabulary:
        made.restrict(torch.randperm(len(of.head))[:vocabulary].to(of.device))
    return made


def all_anchors(batch, of):
    return batch.mark([possible_anchors(example) for example in of])


@torch.no_grad()
def plain_greedy(uncached, prompt, limit, stops=()):
    """The reference: the model's own forward pass over the whole text, for each token."""
    tokens = []
    while len(tokens) < limit and not (tokens and tokens[-1] in stops):
        tokens.append(int(uncached(torch.tensor([prompt + tokens]), use_cache=False).logits[0, -1].argmax()))
    return tokens
