"""Qwen-1's two chat formats, which its checkpoints define in code instead of a template."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ascend_llm.checkpoint.text.conversation import Conversation, Message
from ascend_llm.checkpoint.text.tokenizer import Tokenizer
from ascend_llm.checkpoint.text.vocabularies import END_OF_TEXT, TURN_END, TURN_START
from ascend_llm.errors import CheckpointError, InvalidInputError, check_integer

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


def format_prompt(name: str, tokenizer: Tokenizer, conversation: Conversation, window: int) -> dict[str, Any]:
    variables, messages = conversation.variables, conversation.messages_for(template="")
    for lost, is_given in (
        ("tools", conversation.tools),
        ("documents", variables["documents"]),
        ("tool_calls", conversation.has_tool_calls),
        (conversation.continued_key, conversation.continued_key not in (None, "content")),
    ):
        if is_given:
            raise InvalidInputError(
                f"The {name} format has no place for {lost}. Use a message's content, or pass chat_template.",
                argument=lost,
            )
    if name == "raw":  # for base models: the texts end to end, with nothing between them
        text = "".join(message["content"] for message in messages)
        return {"prompt": text, "prompt_token_ids": tokenizer.encode(text), "stop": [RAW_STOP]}

    window = check_integer("max_window_size", variables.get("max_window_size", window), 0)
    kept, tokens = _fit_window(tokenizer, messages, window)
    text = "\n".join(f"{TURN_START}{m['role']}\n{m['content']}{TURN_END}" for m in kept)
    if conversation.continued_key:
        text, tokens = text.removesuffix(TURN_END), tokens[:-1]
    elif conversation.add_generation_prompt:
        role = str(variables.get("assistant_role", "assistant"))
        text, tokens = f"{text}\n{TURN_START}{role}\n", tokens + _encode_opening(tokenizer, role)
    return {"prompt": text, "prompt_token_ids": tokens}


def _fit_window(
    tokenizer: Tokenizer, messages: Sequence[Message], window: int
) -> tuple[list[Message], list[int]]:
    """The messages that are kept, and their tokens.

    Those are the system message, the last turn, and the newest whole turns before it that, with the system
    message, stay under `window` tokens.
    """
    if messages[0]["role"] != "system":
        messages = [{"role": "system", "content": DEFAULT_SYSTEM}, *messages]
    system_tokens = _encode(tokenizer, messages[:1])[len(tokenizer.encode("\n")) :]
    *history, last_turn = _split_turns(messages[1:]) or [[]]
    kept: list[Message] = []
    kept_tokens: list[int] = []
    for turn in reversed(history):
        longer = _encode(tokenizer, turn) + kept_tokens
        if len(system_tokens) + len(longer) >= window:
            break
        kept, kept_tokens = turn + kept, longer
    return [messages[0], *kept, *last_turn], system_tokens + kept_tokens + _encode(tokenizer, last_turn)


def _encode(tokenizer: Tokenizer, messages: Sequence[Message]) -> list[int]:
    """Roles and contents are encoded apart, as in training. A special token in a content stays text."""
    tokens = []
    for message in messages:
        tokens += _encode_opening(tokenizer, message["role"])
        tokens += tokenizer.encode(message["content"], split_special_tokens=True)
        tokens += tokenizer.encode(TURN_END)
    return tokens


def _encode_opening(tokenizer: Tokenizer, role: str) -> list[int]:
    role_tokens = tokenizer.encode(role, split_special_tokens=True)
    return tokenizer.encode(f"\n{TURN_START}") + role_tokens + tokenizer.encode("\n")


def _split_turns(messages: Sequence[Message]) -> list[list[Message]]:
    """A turn begins whenever the user speaks, or whoever spoke first."""
    turns: list[list[Message]] = []
    asker = "user" if any(message["role"] == "user" for message in messages) else None
    for message in messages:
        if not turns or message["role"] == (asker or messages[0]["role"]):
            turns.append([])
        turns[-1].append(message)
    return turns
