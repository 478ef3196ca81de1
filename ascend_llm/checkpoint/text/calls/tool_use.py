"""Which calls an answer may make."""

from typing import Any, TypedDict, TypeGuard

from ascend_llm.checkpoint.text.calls.formats import CallFormat
from ascend_llm.errors import InvalidInputError, quote


class ToolUse(TypedDict):
    """Plain data, because it is part of a chat prompt."""

    format: str
    functions: dict[str, dict[str, Any]]  # by name, each with any `parameters` and `strict`
    is_required: bool
    is_parallel: bool


def read_tool_use(
    tools: list[dict[str, Any]] | None, choice: object, is_parallel: bool, form: CallFormat | None
) -> ToolUse | None:
    """choice: OpenAI's tool_choice. None if the answer is only text, as far as we can tell."""
    listed = (tool.get("function", tool) for tool in tools or ())
    functions = {
        each["name"]: each for each in listed if isinstance(each, dict) and _is_name(each.get("name"))
    }
    if isinstance(choice, dict) and choice.get("type") == "function":
        named = choice.get("function", choice)
        name = named.get("name") if isinstance(named, dict) else None
        if not _is_name(name) or name not in functions:
            raise _bad_choice(f"tool_choice names {quote(name)}, which is not among the tools.")
        functions, is_parallel = {name: functions[name]}, False
    elif choice not in ("auto", "none", "required"):
        example = '{"type": "function", "function": {"name": ...}}'
        raise _bad_choice(
            f'tool_choice must be "auto", "none", "required" or {example}, got {quote(choice)}.'
        )
    is_required = choice not in ("auto", "none")
    if is_required and not functions:
        raise _bad_choice("tool_choice asks for a call, but there are no tools. Give some.")
    if is_required and form is None:
        raise _bad_choice(
            "This chat template asks for no known format of tool calls. Name a tool_call_parser."
        )
    if form is None or not functions:
        return None
    return ToolUse(format=form.name, functions=functions, is_required=is_required, is_parallel=is_parallel)


def _is_name(value: object) -> TypeGuard[str]:
    return isinstance(value, str) and bool(value)


def _bad_choice(message: str) -> InvalidInputError:
    return InvalidInputError(message, argument="tool_choice")
