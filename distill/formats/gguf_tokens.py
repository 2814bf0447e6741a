"""A tokenizer as GGUF holds it: tokens, merges, and the name of one of llama.cpp's own ways to split text."""

import json
from typing import Any

from gguf import GGUFWriter, TokenType

from distill.target.loading import Target

_ENDINGS, _SPACE = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|", r"|\s*[\r\n]+|\s+(?!\S)|\s+"
LLAMA3 = _ENDINGS + r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _SPACE
QWEN2 = _ENDINGS + r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _SPACE
SPLITTERS = {  # the steps that split a text, and whether a word in the vocabulary skips the merges
    (("words",), False): "gpt-2",
    (("digits", "words"), False): "smollm",
    ((LLAMA3, "bytes"), True): "llama-bpe",
    ((LLAMA3, "bytes"), False): "smaug-bpe",
    ((QWEN2, "bytes"), False): "qwen2",
}


def splitter(tokenizer: Any) -> str | None:
    """llama.cpp's name for what this tokenizer does, if it is a byte-level BPE that llama.cpp has."""
    described = _described(tokenizer)
    model, split = described.get("model", {}), described.get("pre_tokenizer") or {}
    if model.get("type") != "BPE" or described["normalizer"] not in (None, {"type": "NFC"}):
        return None
    return SPLITTERS.get((tuple(map(_step, split.get("pretokenizers", [split]))), model["ignore_merges"]))


def _step(step: dict[str, Any]) -> str:
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return "words" if step["use_regex"] else "bytes"
        case {"type": "Digits", "individual_digits": True}:
            return "digits"
        case {"type": "Split", "behavior": "Isolated", "invert": False, "pattern": {"Regex": pattern}}:
            return pattern
    return "other"


def _described(tokenizer: Any) -> dict[str, Any]:
    return json.loads(tokenizer.backend_tokenizer.to_str()) if tokenizer.is_fast else {}


def add_tokens(writer: GGUFWriter, target: Target, size: int, reads_text: bool) -> None:
    """A drafter on the target's states never `reads_text`, so a list of tokens does for it, whatever their kind."""
    tokenizer = target.tokenizer
    tokens, kinds = [f"[PAD{index}]" for index in range(size)], [TokenType.UNUSED] * size
    added = tokenizer.added_tokens_decoder
    for token, index in tokenizer.get_vocab().items():
        if index < size:
            tokens[index], kinds[index] = token, TokenType.NORMAL
            if index in added:
                kinds[index] = TokenType.CONTROL if added[index].special else TokenType.USER_DEFINED
    merges = _described(tokenizer)["model"]["merges"] if reads_text else []
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(splitter(tokenizer) if reads_text else "gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    writer.add_token_merges([" ".join(pair) for pair in merges] or ["none"])  # the list may not be empty
    if not reads_text:
        return
    # llama.cpp has three places for tokens that end a reply, and knows the usual ones by their text.
    stops = sorted(target.stop_tokens, key=lambda token: (token != tokenizer.eos_token_id, token))
    special = {"bos": tokenizer.bos_token_id, "unk": tokenizer.unk_token_id, "pad": tokenizer.pad_token_id}
    for name, index in (special | dict(zip(("eos", "eot", "eom"), stops, strict=False))).items():
        if index is not None:
            getattr(writer, f"add_{name}_token_id")(index)
    wrapped = tokenizer.encode("a")
    writer.add_add_bos_token(wrapped[0] == tokenizer.bos_token_id)
    writer.add_add_eos_token(wrapped[-1] == tokenizer.eos_token_id)
    if isinstance(templates := tokenizer.chat_template, dict):
        templates = [{"name": name, "template": text} for name, text in templates.items()]
    if templates:
        writer.add_chat_template(templates)
