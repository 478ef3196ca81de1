"""Tokens that a checkpoint lists beside its vocabulary, read as transformers reads them."""

from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken

from ascend_llm.checkpoint.fields import Fields

FLAGS = ("lstrip", "rstrip", "single_word", "normalized", "special")


def read_tokenizer_config(folder: Path) -> Fields:
    """tokenizer_config.json. Until it listed `added_tokens_decoder`, special_tokens_map.json outranked it."""
    config = Fields.read(folder / "tokenizer_config.json", optional=True)
    older = Fields.read(folder / "special_tokens_map.json", optional=True).values
    if config.has("added_tokens_decoder"):
        older = {key: value for key, value in older.items() if key.endswith("_token") and not config.has(key)}
    return Fields(config.values | older, config.origin)


def named_tokens(config: Fields) -> dict[str, AddedToken]:
    """`eos_token` and its like, each stored as a string or as an object with `content`."""
    values = {key: value for key, value in config.values.items() if key.endswith("_token")}
    if isinstance(config.values.get("extra_special_tokens"), dict):
        values |= config.values["extra_special_tokens"]
    tokens = {name: _special_token(value) for name, value in values.items()}
    return {name: token for name, token in tokens.items() if token}


def add_listed_tokens(tokenizer: tokenizers.Tokenizer, folder: Path, config: Fields) -> None:
    """A listed token is never split into pieces, even if the vocabulary has it only as an ordinary one."""
    named = named_tokens(config).values()
    extra = config.values.get("extra_special_tokens") or config.values.get("additional_special_tokens")
    special = [*named, *filter(None, map(_special_token, extra if isinstance(extra, list) else []))]
    added = {token.content: token for token in tokenizer.get_added_tokens_decoder().values()}

    if config.has("added_tokens_decoder"):
        source = config.section("added_tokens_decoder")
        listed = {int(key): _added_token(source.section(key)) for key in source.values if key.isdecimal()}
    else:
        source = Fields.read(folder / "added_tokens.json", optional=True)
        special_texts = {token.content for token in special}
        listed = {
            source.integer(text, low=0): AddedToken(text, special=text in special_texts)
            for text in source.values
            if text not in added
        }

    changed = {
        at: token for at, token in sorted(listed.items()) if not _same(token, added.get(token.content))
    }
    new_ids = [at for at, token in changed.items() if tokenizer.token_to_id(token.content) is None]
    named_texts = {token.content for token in named}
    for token in changed.values():
        token.special = token.special or token.content in named_texts
        added[token.content] = token
    unlisted = [token for token in special if token.content not in added]
    if changed or unlisted:  # each call rebuilds the tokenizer's index of added tokens
        tokenizer.add_tokens([*changed.values(), *unlisted])
    for expected in new_ids:
        text = listed[expected].content
        if tokenizer.token_to_id(text) != expected:
            raise source.error(
                f"it gives {text!r} the id {expected}, but the vocabulary's next is "
                f"{tokenizer.token_to_id(text)}. Use the tokenizer files of one release."
            )


def _added_token(entry: Fields) -> AddedToken:
    return AddedToken(entry.text("content"), **{flag: entry.flag(flag) for flag in FLAGS if entry.has(flag)})


def _special_token(value: Any) -> AddedToken | None:
    entry = value if isinstance(value, dict) else {"content": value}
    if not isinstance(entry.get("content"), str):
        return None
    return _added_token(Fields(entry | {"special": True}, "tokenizer_config.json"))


def _same(token: AddedToken, other: AddedToken | None) -> bool:
    return other is not None and all(getattr(token, flag) == getattr(other, flag) for flag in FLAGS)
