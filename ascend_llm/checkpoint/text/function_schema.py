"""Describes a Python function as a tool, from its type hints and its Google-style docstring."""

import inspect
import re
import types
import typing
from collections.abc import Callable
from typing import Any

import msgspec

from ascend_llm.errors import InvalidInputError


def function_schema(function: Callable[..., object]) -> dict[str, Any]:
    """The form is that of transformers' get_json_schema, which templates expect."""
    try:
        description = _describe(function)
    except (KeyError, NameError, TypeError, msgspec.DecodeError) as error:
        raise InvalidInputError(
            f"The tool {function.__name__} needs a JSON type hint for each argument, and a docstring that "
            f"describes each under 'Args:' (the trouble is with {error}). Or pass its JSON schema.",
            argument="tools",
        ) from None
    return {"type": "function", "function": description}


def _describe(function: Callable[..., object]) -> dict[str, Any]:
    summary, sections = _split(r"^\s*(Args|Returns|Raises):", inspect.getdoc(function) or "")
    _, notes = _split(r"^\s*(\w+)(?: \(.*?\))?:", sections.get("Args", ""))
    hints = typing.get_type_hints(function)
    parameters: dict[str, Any] = {"type": "object", "properties": {}}
    for name, parameter in inspect.signature(function).parameters.items():
        schema = _type_schema(hints[name])
        note, has_choices, choices = re.sub(r"\s*\n\s*", " ", notes[name]).partition("(choices:")
        if has_choices:
            schema["enum"] = msgspec.json.decode(choices.removesuffix(")"))
        parameters["properties"][name] = schema | {"description": note.strip()}
        if parameter.default is parameter.empty:
            parameters.setdefault("required", []).append(name)
    description = {"name": function.__name__, "description": summary, "parameters": parameters}
    if "return" in hints:
        note_of_result = {"description": sections["Returns"]} if "Returns" in sections else {}
        description["return"] = _type_schema(hints["return"]) | note_of_result
    return description


def _split(heading: str, text: str) -> tuple[str, dict[str, str]]:
    """The text before the first heading, and the text under each."""
    first, *rest = (part.strip() for part in re.split(heading, text, flags=re.MULTILINE))
    return first, dict(zip(rest[::2], rest[1::2], strict=True))


def _type_schema(hint: Any) -> dict[str, Any]:
    origin, members = typing.get_origin(hint), typing.get_args(hint)
    if origin is typing.Literal:
        return _type_schema(type(members[0])) | {"enum": list(members)}
    if origin not in (typing.Union, types.UnionType):
        return msgspec.json.schema(hint)
    schemas = [_type_schema(member) for member in members if member is not types.NoneType]
    schema = schemas[0]
    if len(schemas) > 1:
        are_plain = all(list(each) == ["type"] for each in schemas)
        schema = {"type": sorted(each["type"] for each in schemas)} if are_plain else {"anyOf": schemas}
    return schema | {"nullable": True} if types.NoneType in members else schema
