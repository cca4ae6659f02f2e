"""A tokenizer of the Hugging Face hub as GGUF's metadata, if llama.cpp gives the same tokens."""

import json
import re
from typing import Any

from gguf import TokenType

_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*|"
    r"\s*[\r\n]+|\s+(?!\S)|\s+"
)
_BYTES = "ByteLevel"
# llama.cpp's names for the steps that split a text, and for whether a whole word skips the merges.
_SPLITTERS = {
    ((f"{_BYTES} words",), False): "gpt-2",
    (("Digits", f"{_BYTES} words"), False): "smollm",
    ((_WORDS.replace("DIGITS", r"\p{N}"), _BYTES), False): "qwen2",
    ((_WORDS.replace("DIGITS", r"\p{N}{1,3}"), _BYTES), True): "llama-bpe",
}
_SPACE = "\u2581"


def _steps(part: Any) -> list[Any]:
    inner = part and (part.get("pretokenizers") or part.get("normalizers"))
    return inner or ([part] if part and part["type"] != "Sequence" else [])


def _step_name(step: Any) -> str:
    if step["type"] == "Split" and step["behavior"] == "Isolated" and not step["invert"]:
        return str(step["pattern"].get("Regex"))
    if step["type"] == _BYTES and not step["add_prefix_space"]:
        return f"{_BYTES} words" if step["use_regex"] else _BYTES
    return "Digits" if step.get("individual_digits") else f"another {step['type']}"


class Vocabulary:
    """Making it raises ValueError for a tokenizer that llama.cpp does not have."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, backend = tokenizer, getattr(tokenizer, "backend_tokenizer", None)
        self._content = content = json.loads(backend.to_str()) if backend else {"model": {}}
        model = content["model"]
        steps, changes = _steps(content.get("pre_tokenizer")), _steps(content.get("normalizer"))
        names, kinds = tuple(map(_step_name, steps)), {each["type"] for each in (*steps, *changes)}
        self._splitter = _SPLITTERS.get((names, bool(model.get("ignore_merges"))))
        has_bytes = self._splitter and all(each["type"] == "NFC" for each in changes)
        has_pieces = (
            model.get("byte_fallback") and kinds and kinds <= {"Metaspace", "Prepend", "Replace"}
        )
        if model.get("type") != "BPE" or not (has_bytes or has_pieces):
            described = ", ".join([model.get("type", "no tokenizer.json"), *sorted(kinds)])
            raise ValueError(
                f"gguf does not cover the tokenizer {type(tokenizer).__name__} ({described}). It "
                "covers those of GPT-2, SmolLM, Llama, Mistral 7B and Qwen."
            )

    def _tokens(self, size: int) -> tuple[list[str], list[TokenType]]:
        tokens, types = [f"[PAD{n}]" for n in range(size)], [TokenType.UNUSED] * size
        model = self._content["model"]
        known = [(n, text, TokenType.NORMAL) for text, n in model["vocab"].items()]
        for each in self._content["added_tokens"]:
            kind = TokenType.CONTROL if each["special"] else TokenType.USER_DEFINED
            known.append((each["id"], each["content"], kind))
        for index, text, kind in known:
            if index >= size:
                raise ValueError(f"the tokenizer has a token {index}, and the model only {size}")
            is_byte = not self._splitter and re.fullmatch("<0x[0-9A-F]{2}>", text)
            tokens[index], types[index] = text, TokenType.BYTE if is_byte else kind
        return tokens, types

    def add_to(self, writer: Any, size: int, ends: list[int]) -> None:
        """`ends` are the tokens at which the model stops generating."""
        tokenizer, (tokens, types) = self._tokenizer, self._tokens(size)
        merges = [
            each.split(" ") if isinstance(each, str) else each
            for each in self._content["model"]["merges"]
        ]
        writer.add_tokenizer_model("gpt2" if self._splitter else "llama")
        writer.add_tokenizer_pre(self._splitter or "default")
        writer.add_token_list(tokens)
        writer.add_token_types(types)
        if self._splitter:
            writer.add_token_merges([" ".join(each) for each in merges])
        else:
            # It merges the pair whose result has the highest score.
            ranks = {"".join(each): rank for rank, each in reversed(list(enumerate(merges)))}
            writer.add_token_scores([-float(ranks.get(each, len(merges))) for each in tokens])
            writer.add_add_space_prefix(tokenizer.tokenize("a")[0].startswith(_SPACE))
        for name in "bos", "eos", "unk", "pad":
            if (index := getattr(tokenizer, f"{name}_token_id")) is not None:
                getattr(writer, f"add_{name}_token_id")(index)
        for index in [each for each in ends if each != tokenizer.eos_token_id][-1:]:
            writer.add_eot_token_id(index)
        bare, whole = (tokenizer.encode("a", add_special_tokens=each) for each in (False, True))
        writer.add_add_bos_token(whole[0] != bare[0])
        writer.add_add_eos_token(whole[-1] != bare[-1])
        if isinstance(template := tokenizer.chat_template, dict):
            template = [{"name": name, "template": each} for name, each in template.items()]
        if template:
            writer.add_chat_template(template)
