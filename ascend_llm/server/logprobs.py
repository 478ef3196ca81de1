"""Log-probabilities in the three shapes that clients read.

A long text has millions, so the arrays are iterators, which `json_pieces` reads while the reply is sent.
"""

from collections.abc import Iterable, Iterator, Sequence

from ascend_llm.checkpoint.text.tokenizer import TokenDecoder, Tokenizer
from ascend_llm.engine.outputs import Logprob, TokenLogprobs
from ascend_llm.server.encoding import Json

IMPOSSIBLE = -9999.0  # JSON has no infinity, and OpenAI writes this


def for_chat(
    tokenizer: Tokenizer, tokens: Sequence[int], entries: Sequence[TokenLogprobs], top: int
) -> Iterator[Json]:
    def describe(token: int, entry: TokenLogprobs) -> Json:
        data = tokenizer.token_bytes(token)
        return {"token": _name(data), "logprob": _number(entry[token]), "bytes": list(data)}

    return (
        describe(token, entry) | {"top_logprobs": [describe(each, entry) for each in _ranked(entry)[:top]]}
        for token, entry in zip(tokens, entries, strict=True)
    )


def for_completion(
    tokenizer: Tokenizer,
    tokens: Sequence[int],
    entries: Sequence[TokenLogprobs | None],
    offsets: Iterable[int],
) -> Json:
    def by_name(entry: TokenLogprobs) -> dict[str, float]:
        named: dict[str, float] = {}
        for token in _ranked(entry):  # of two tokens with one spelling, the likelier stays
            named.setdefault(_name(tokenizer.token_bytes(token)), _number(entry[token]))
        return named

    return {
        "tokens": (_name(tokenizer.token_bytes(token)) for token in tokens),
        "token_logprobs": (e and _number(e[token]) for token, e in zip(tokens, entries, strict=True)),
        "top_logprobs": (entry and by_name(entry) for entry in entries),
        "text_offset": offsets,
    }


def for_vllm(entries: Sequence[TokenLogprobs | None], top: int) -> Iterator[Json | None]:
    def describe(entry: TokenLogprobs) -> Json:
        own = next(iter(entry))
        return {
            str(token): {"logprob": _number(each), "rank": each.rank, "decoded_token": each.decoded_token}
            for token, each in entry.items()
            if token == own or each.rank <= top
        }

    return (describe(entry) if entry else None for entry in entries)


def offsets_in_prompt(tokenizer: Tokenizer, tokens: Sequence[int], text: str) -> Iterator[int]:
    """Where each token starts. The tokenizer may have put a start token or a space before the text."""
    decoder = TokenDecoder(tokenizer, (), skip_special=False)
    offset = 0
    for token in tokens:
        leftover, piece = decoder.add(token)
        offset = min(len(text), offset + len(leftover))
        yield offset
        if not text.startswith(piece, offset):
            piece = "" if tokenizer.is_skipped(token) else piece.removeprefix(" ")
        offset += len(piece)


def _ranked(entry: TokenLogprobs) -> list[int]:
    return sorted(entry, key=lambda token: (-entry[token].logprob, token))


def _number(entry: Logprob) -> float:
    return entry.logprob if entry.logprob > IMPOSSIBLE else IMPOSSIBLE


def _name(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:  # part of a character, written as OpenAI does
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
