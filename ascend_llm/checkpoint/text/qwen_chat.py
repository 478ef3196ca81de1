"""Qwen-1's two chat formats, which its checkpoints define in code instead of a template."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ascend_llm.checkpoint.text.chat import Message
from ascend_llm.checkpoint.text.tokenizer import Tokenizer
from ascend_llm.checkpoint.text.vocabularies import END_OF_TEXT, TURN_END, TURN_START
from ascend_llm.errors import CheckpointError

DEFAULT_SYSTEM = "You are a helpful assistant."
DEFAULT_WINDOW = 6144
# generation_config.json lists only the first of a format's stops.
STOP_TOKENS = {"chatml": (END_OF_TEXT, TURN_START, TURN_END), "raw": (END_OF_TEXT,)}
RAW_STOP = "Human:"
PUBLISHED_IDS = {END_OF_TEXT: 151643, TURN_START: 151644, TURN_END: 151645}


def stop_token_ids(chat_format: str, tokenizer: Tokenizer | None) -> frozenset[int]:
    ids = map(tokenizer.special_id if tokenizer else PUBLISHED_IDS.get, STOP_TOKENS[chat_format])
    return frozenset(token for token in ids if token is not None)


def refuse_cut_vocabulary(folder: Path, tokenizer: Tokenizer | None, end_tokens: frozenset[int]) -> None:
    """Special ids follow the file's last line, so a file cut between two lines would shift them all."""
    published = PUBLISHED_IDS[END_OF_TEXT]
    found = tokenizer.special_id(END_OF_TEXT) if tokenizer else None
    if found is not None and found < published and published in end_tokens:
        raise CheckpointError(
            f"{folder / 'qwen.tiktoken'} is truncated ({found} of {published} tokens). Download it again."
        )


def raw_prompt(tokenizer: Tokenizer, messages: Sequence[Message]) -> dict[str, Any]:
    """For base models: the texts end to end, with nothing between them."""
    text = "".join(message["content"] for message in messages)
    return {"prompt": text, "prompt_token_ids": tokenizer.encode(text), "stop": [RAW_STOP]}


def chatml_prompt(
    tokenizer: Tokenizer, messages: Sequence[Message], window: int, answerer: str | None
) -> dict[str, Any]:
    """Keeps the newest whole turns that, with the system text, stay under `window` tokens.

    The open turn is not counted. Roles and contents are encoded apart, as in training, and a special token
    written in a content stays text. `answerer` is the role whose message the prompt opens.
    """
    start, newline = tokenizer.encode(TURN_START), tokenizer.encode("\n")

    def opening(role: str) -> list[int]:
        return [*newline, *start, *tokenizer.encode(role, split_special_tokens=True), *newline]

    def encode(turn: Sequence[Message]) -> list[int]:
        tokens = []
        for message in turn:
            content = tokenizer.encode(message["content"], split_special_tokens=True)
            tokens += [*opening(message["role"]), *content, *tokenizer.encode(TURN_END)]
        return tokens

    if messages[0]["role"] != "system":
        messages = [{"role": "system", "content": DEFAULT_SYSTEM}, *messages]
    system_tokens = encode(messages[:1])[len(newline) :]
    *history, kept = _split_turns(messages[1:]) or [[]]
    open_tokens = encode(kept)
    history_tokens: list[int] = []
    for turn in reversed(history):
        longer = encode(turn) + history_tokens
        if len(system_tokens) + len(longer) >= window:
            break
        history_tokens, kept = longer, turn + kept

    text = "\n".join(f"{TURN_START}{m['role']}\n{m['content']}{TURN_END}" for m in [messages[0], *kept])
    tokens = system_tokens + history_tokens + open_tokens
    if answerer is not None:
        text, tokens = f"{text}\n{TURN_START}{answerer}\n", tokens + opening(answerer)
    return {"prompt": text, "prompt_token_ids": tokens}


def _split_turns(messages: Sequence[Message]) -> list[list[Message]]:
    """A turn begins whenever the user speaks, or whoever spoke first."""
    turns: list[list[Message]] = []
    asker = "user" if any(message["role"] == "user" for message in messages) else None
    for message in messages:
        if not turns or message["role"] == (asker or messages[0]["role"]):
            turns.append([])
        turns[-1].append(message)
    return turns
