"""How a value is spelled between <parameter> tags, where nothing but its schema tells text from JSON."""

import ast
import contextlib
import itertools
import json
from collections.abc import Iterator
from typing import Any

import msgspec

ANNOTATIONS = frozenset(
    {
        "title",
        "description",
        "default",
        "examples",
        "deprecated",
        "readOnly",
        "writeOnly",
        "$comment",
        "$schema",
    }
)
DEFINITIONS = ("$defs", "definitions")
MOST_BRANCHES, MOST_STEPS = 64, 8
TYPE_NAMES = {str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}


class Parameter:
    """One property of a tool's `parameters`. Those may be anything, since only strict tools are checked."""

    def __init__(self, parameters: object, key: str) -> None:
        root = _as_dict(parameters)
        self.schema = _as_dict(root.get("properties")).get(key, {})
        branches = list(itertools.islice(_branches(self.schema, root, MOST_STEPS), MOST_BRANCHES))
        if len(branches) == MOST_BRANCHES or not all(map(_types, branches)):
            branches = []
        self.types = set().union(*map(_types, branches))  # empty if any is allowed
        # Whether it is written without quotes. A grammar can enforce a pattern or a length only in JSON.
        is_simple = all(branch.keys() <= {"type", "enum", "const"} for branch in branches)
        self.is_text = is_simple and self.types - {"null"} == {"string"}
        self.is_flag = {"type": "boolean"} in branches
        listed = [_listed(branch) for branch in branches if "string" in _types(branch)]
        self.choices = (
            [each for own in listed for each in own if isinstance(each, str)] if all(listed) else []
        )

    def to_json(self, written: str) -> str:
        """For one that is not `is_text`. Templates print some values as Python does, so models do too."""
        spellings = [written.strip()]
        with contextlib.suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            spellings.append(json.dumps(ast.literal_eval(spellings[0]), ensure_ascii=False))
        for spelling in spellings:
            with contextlib.suppress(msgspec.DecodeError, ValueError, RecursionError):
                if _type_of(msgspec.json.decode(spelling)) in self.types or "string" not in self.types:
                    return spelling
        return json.dumps(written, ensure_ascii=False)


def _branches(schema: object, root: dict[str, Any], steps: int) -> Iterator[dict[str, Any]]:
    """The alternatives that a schema allows, each without annotations."""
    own = {key: value for key, value in _as_dict(schema).items() if key not in ANNOTATIONS}
    if steps and list(own) == ["$ref"]:
        section, _, name = str(own["$ref"]).removeprefix("#/").partition("/")
        yield from _branches(_as_dict(root.get(section)).get(name), root, steps - 1)
    elif steps and list(own) == ["anyOf"] and isinstance(own["anyOf"], list) and own["anyOf"]:
        for alternative in own["anyOf"]:
            yield from _branches(alternative, root, steps - 1)
    else:
        yield own


def _listed(branch: dict[str, Any]) -> list[Any]:
    values = [branch["const"]] if "const" in branch else branch.get("enum")
    return values if isinstance(values, list) else []


def _types(branch: dict[str, Any]) -> set[str]:
    named = branch.get("type", [])
    types = {
        "number" if name == "integer" else str(name)
        for name in (named if isinstance(named, list) else [named])
    }
    listed = set(map(_type_of, _listed(branch)))
    return types & listed if types and listed else types | listed


def _type_of(value: object) -> str:
    return TYPE_NAMES.get(type(value), "null")


def _as_dict(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
