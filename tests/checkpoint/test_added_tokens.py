"""Tokens that are listed beside the vocabulary, against transformers."""

import json

import pytest
import transformers

from ascend_llm.checkpoint.text.tokenizer import Tokenizer
from tests.tiny import write_tokenizer

TEXT = "a <|a|> b<|b|>c <|new|> <|start|> d<|end|>"
IN_VOCABULARY = {"<|a|>": 258, "<|b|>": 259}


def listed(token_id, content, **flags):
    return {"added_tokens_decoder": {str(token_id): {"content": content, **flags}}}


@pytest.mark.parametrize(
    ("config", "other_files"),
    [
        (listed(258, "<|a|>", special=True), {}),
        (listed(258, "<|a|>", special=False), {}),
        (listed(258, "<|a|>"), {}),
        (listed(258, "<|a|>", lstrip=True, rstrip=True), {}),
        (listed(259, "<|b|>", single_word=True) | {"pad_token": "<|a|>"}, {}),
        (listed(258, "<|a|>", special=False) | {"pad_token": "<|a|>"}, {}),
        (listed(257, "<|start|>", special=True, rstrip=True), {}),
        (listed(260, "<|new|>", special=True), {}),
        ({"eos_token": "<|a|>", "bos_token": {"__type": "AddedToken", "content": "<|b|>"}}, {}),
        ({"additional_special_tokens": ["<|a|>", "<|new|>"]}, {}),
        ({"extra_special_tokens": ["<|a|>"]}, {}),
        ({"extra_special_tokens": {"tool_token": "<|a|>"}}, {}),
        ({"image_token": "<|a|>"}, {}),
        ({}, {"special_tokens_map.json": {"additional_special_tokens": ["<|a|>"]}}),
        ({"eos_token": "<|end|>"}, {"special_tokens_map.json": {"eos_token": "<|b|>"}}),
        ({}, {"special_tokens_map.json": {"pad_token": {"content": "<|a|>", "lstrip": True}}}),
        (listed(259, "<|b|>"), {"special_tokens_map.json": {"additional_special_tokens": ["<|a|>"]}}),
        ({"pad_token": "<|new|>"}, {"added_tokens.json": {"<|new|>": 260, "<|a|>": 258}}),
    ],
    ids=lambda value: json.dumps(value)[-50:],
)
def test_listed_tokens_are_encoded_and_skipped_as_in_transformers(tmp_path, config, other_files):
    write_tokenizer(tmp_path)
    stored = json.loads((tmp_path / "tokenizer.json").read_text())
    stored["model"]["vocab"] |= {"<|end|>": 256, "<|start|>": 257, **IN_VOCABULARY}
    files = {"tokenizer.json": stored, "tokenizer_config.json": {}}
    for name, content in files.items():
        (tmp_path / name).write_text(json.dumps(content))
    without_lists = Tokenizer(tmp_path).encode(TEXT)
    for name, content in {"tokenizer_config.json": config, **other_files}.items():
        (tmp_path / name).write_text(json.dumps(content))

    ours, reference = Tokenizer(tmp_path), transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path)
    tokens = ours.encode(TEXT)
    assert tokens == reference.encode(TEXT) != without_lists
    assert ours.end_token_id == reference.eos_token_id
    for skip in (True, False):
        assert ours.decode(tokens, skip_special_tokens=skip) == reference.decode(tokens, skip)
