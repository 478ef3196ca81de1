"""A tiny tokenizer of each kind. Ids below 256 are bytes, and 256 and 257 are special tokens."""

import base64
import json

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

from ascend_llm.engine.request import Completion
from tests.tiny import END, TEMPLATE, write_tokenizer

PIECES = ["▁", "a", "b", "▁a", "▁▁", "ab", "\ufffd", "好"]


def write_tiktoken(folder):
    lines = (f"{base64.b64encode(bytes([byte])).decode()} {byte}\n" for byte in range(256))
    (folder / "qwen.tiktoken").write_text("".join(lines))


def write_llama_style(folder):
    tokenizer = _sentencepiece()
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    _save(tokenizer, folder)


def write_metaspace(folder):
    tokenizer = _sentencepiece()
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.decoder = decoders.Sequence([decoders.Metaspace(), decoders.ByteFallback()])
    _save(tokenizer, folder)


def _sentencepiece():
    names = [*(f"<0x{byte:02X}>" for byte in range(256)), "<|end|>", "<|start|>", *PIECES]
    vocab = {name: index for index, name in enumerate(names)}
    tokenizer = Tokenizer(models.BPE(vocab, [("▁", "a"), ("▁", "▁"), ("a", "b")], byte_fallback=True))
    tokenizer.add_special_tokens(["<|end|>", "<|start|>"])
    return tokenizer


def _save(tokenizer, folder):
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"eos_token": "<|end|>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


WRITERS = {
    "byte-level": write_tokenizer,
    "tiktoken": write_tiktoken,
    "llama-style": write_llama_style,
    "metaspace": write_metaspace,
}


def dictate(monkeypatch, tokens):
    """Makes every model without drafts write these tokens, and then its end token."""
    tokens = [*tokens, END]
    monkeypatch.setattr(Completion, "append", lambda self, _: _append(self, tokens[self.generated]))


_append = Completion.append
