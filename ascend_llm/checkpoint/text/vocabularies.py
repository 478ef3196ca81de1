"""The files in which models store their tokens, each read by its own library."""

import base64
import codecs
import copy
import re
import unicodedata
from functools import cached_property
from pathlib import Path
from typing import Protocol

import tiktoken
import tokenizers

from ascend_llm.checkpoint.fields import Fields, read_text
from ascend_llm.checkpoint.text.added_tokens import add_listed_tokens
from ascend_llm.errors import CheckpointError, InvalidInputError

END_OF_TEXT, TURN_START, TURN_END = "<|endoftext|>", "<|im_start|>", "<|im_end|>"
# qwen.tiktoken holds neither of these. The special tokens' ids follow the file's last one.
QWEN_SPECIAL_TOKENS = (END_OF_TEXT, TURN_START, TURN_END, *(f"<|extra_{i}|>" for i in range(205)))
QWEN_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_UPPER, _LOWER = (
    rf"[{kinds}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for kinds in (r"\p{Lu}\p{Lt}", r"\p{Ll}")
)
KIMI_PATTERN = (
    rf"[\p{{Han}}]+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    rf"|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
KIMI_FILE, KIMI_ADDED_TOKENS = "tiktoken.model", 256
# Byte-level vocabularies spell a visible byte as itself, and the others as the letters from U+0100 on.
_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF_LETTER = {chr(byte): byte for byte in _VISIBLE} | {
    chr(letter): byte for letter, byte in enumerate(sorted(set(range(256)) - set(_VISIBLE)), 256)
}
LONG_TEXT = 10_000  # characters; some milliseconds of work
REPLACEMENT = "\ufffd"  # what invalid UTF-8 decodes to
# Python writes one replacement for a character that is cut short. SentencePiece writes one for each byte.
REPLACE_EACH_BYTE = "ascend_llm.replace_each_byte"
codecs.register_error(REPLACE_EACH_BYTE, lambda error: (REPLACEMENT, error.start + 1))


class Vocabulary(Protocol):
    utf8_errors: str  # the `errors` with which its tokens' bytes are decoded

    def encode(self, text: str, add_special: bool, split_special: bool) -> list[int]: ...

    def decode(self, token_ids: list[int], skip_special: bool) -> str: ...

    def token_bytes(self, token: int, first: bool) -> bytes: ...

    def special_id(self, token: str) -> int | None: ...


class JsonVocabulary:
    """tokenizer.json, or the vocab.json and merges.txt that Qwen2's slow tokenizer saves in its place."""

    def __init__(self, path: Path, config: Fields) -> None:
        try:
            whole = path.name == "tokenizer.json"
            self._tokenizer = tokenizers.Tokenizer.from_str(read_text(path)) if whole else _qwen2_bpe(path)
        except CheckpointError:
            raise
        except Exception as error:  # the library raises nothing narrower
            raise CheckpointError(f"{path} is not a usable tokenizer ({error}). Download it again.") from None
        # Settings left over from training would silently cut or pad a prompt.
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        add_listed_tokens(self._tokenizer, path.parent, config)
        decoder = self._tokenizer.decoder
        has_byte_fallback = decoder is not None and decoder.decode(["<0x41>"]) == "A"
        self.utf8_errors = REPLACE_EACH_BYTE if has_byte_fallback else "replace"

    @cached_property
    def _splitting_tokenizer(self) -> tokenizers.Tokenizer:
        """A copy, because the switch is a state of the tokenizer, which threads share."""
        tokenizer = copy.deepcopy(self._tokenizer)
        tokenizer.encode_special_tokens = True
        return tokenizer

    def encode(self, text: str, add_special: bool, split_special: bool) -> list[int]:
        tokenizer = self._splitting_tokenizer if split_special else self._tokenizer
        if len(text) > LONG_TEXT:  # only the call for batches lets other threads run meanwhile
            return list(tokenizer.encode_batch([text], add_special_tokens=add_special)[0].ids)
        return list(tokenizer.encode(text, add_special_tokens=add_special).ids)

    def decode(self, token_ids: list[int], skip_special: bool) -> str:
        return str(self._tokenizer.decode(token_ids, skip_special_tokens=skip_special))

    def token_bytes(self, token: int, first: bool) -> bytes:
        spelling: str = self._tokenizer.id_to_token(token) or ""
        alone = self.decode([token], False)
        if REPLACEMENT in alone:  # part of a character
            if found := re.fullmatch("<0x([0-9A-Fa-f]{2})>", spelling):
                return bytes.fromhex(found[1])
            if all(letter in _BYTE_OF_LETTER for letter in spelling):
                return bytes(_BYTE_OF_LETTER[letter] for letter in spelling)
        # SentencePiece drops the space at the start of a text, so a later token is read after itself.
        text = alone if first else self.decode([token, token], False)[len(alone) :]
        return text.encode()

    def special_id(self, token: str) -> int | None:
        found: int | None = self._tokenizer.token_to_id(token)
        return found


def _qwen2_bpe(vocab_path: Path) -> tokenizers.Tokenizer:
    lines = read_text(vocab_path.with_name("merges.txt")).splitlines()
    pairs = (line.split() for line in lines if line.strip() and not line.startswith("#version"))
    merges = [(first, second) for first, second in pairs]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(Fields.read(vocab_path).values, merges))
    tokenizer.normalizer = tokenizers.normalizers.NFC()
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(
        [
            tokenizers.pre_tokenizers.Split(tokenizers.Regex(QWEN_PATTERN), "isolated"),
            tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    return tokenizer


class TiktokenVocabulary:
    """Qwen-1's or Kimi's. It puts no special tokens around a text."""

    utf8_errors = "replace"

    def __init__(self, path: Path, config: Fields) -> None:
        ranks, self._is_kimi = _read_ranks(path), path.name == KIMI_FILE
        added = dict(enumerate(QWEN_SPECIAL_TOKENS, len(ranks)))
        self._shown: set[int] = set()  # added tokens that are ordinary text
        if self._is_kimi:
            listed = config.section("added_tokens_decoder")
            entries = {
                at: listed.section(str(at)) for at in range(len(ranks), len(ranks) + KIMI_ADDED_TOKENS)
            }
            added = {
                at: entry.text("content", default=f"<|reserved_token_{at}|>") for at, entry in entries.items()
            }
            self._shown = {at for at, entry in entries.items() if not entry.flag("special", default=True)}
        self._ordinary_count, self._special_ids = len(ranks), {token: at for at, token in added.items()}
        if len(self._special_ids) < len(added):
            raise config.error("added_tokens_decoder lists a token twice. Restore the model's original file.")
        pattern = KIMI_PATTERN if self._is_kimi else QWEN_PATTERN
        self._encoding = tiktoken.Encoding(
            path.name, pat_str=pattern, mergeable_ranks=ranks, special_tokens=self._special_ids
        )

    def encode(self, text: str, add_special: bool, split_special: bool) -> list[int]:
        text = text if self._is_kimi else unicodedata.normalize("NFC", text)
        try:
            if split_special:
                return self._encoding.encode(text, disallowed_special=())
            return self._encoding.encode(text, allowed_special="all")
        except ValueError as error:  # the pattern gives up on a run of about a million spaces
            raise InvalidInputError(f"The text cannot be tokenized ({error}). Shorten it.") from None

    def decode(self, token_ids: list[int], skip_special: bool) -> str:
        end = self._ordinary_count if skip_special else self._encoding.n_vocab
        kept = [token for token in token_ids if token < end or token in self._shown]
        return self._encoding.decode(kept, errors="replace")

    def token_bytes(self, token: int, first: bool) -> bytes:
        return self._encoding.decode_single_token_bytes(token) if token < self._encoding.n_vocab else b""

    def special_id(self, token: str) -> int | None:
        return self._special_ids.get(token)


def _read_ranks(path: Path) -> dict[bytes, int]:
    """tiktoken's own reader caches a file by its path, and so would miss a change."""
    ranks = {}
    for number, line in enumerate(read_text(path).splitlines(), 1):
        try:
            if line.strip():
                token, rank = line.split()
                ranks[base64.b64decode(token, validate=True)] = int(rank)
        except ValueError:
            raise CheckpointError(f"{path} is damaged at line {number}. Download it again.") from None
    every_byte = all(bytes([byte]) in ranks for byte in range(256))
    if not every_byte or sorted(ranks.values()) != list(range(len(ranks))):
        raise CheckpointError(f"{path} is incomplete: some tokens are missing. Download it again.")
    return ranks
