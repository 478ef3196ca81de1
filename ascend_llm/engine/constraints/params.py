"""The form that an answer must have."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ascend_llm.errors import InvalidInputError, quote
from ascend_llm.util.vllm_arguments import explains_unknown_arguments

KINDS = ("json", "json_object", "regex", "choice", "grammar")


@explains_unknown_arguments
@dataclass(frozen=True, kw_only=True)
class StructuredOutputsParams:
    """Give exactly one of the first five. In a chat, it applies to what follows the model's reasoning.

    Attributes:
        json: A JSON schema, as a dict, as text, or as a pydantic class.
        json_object: True for any JSON object.
        regex: A regular expression that the whole answer matches.
        choice: Texts, of which the answer is one.
        grammar: A grammar in Lark's syntax or in GBNF.
        whitespace_pattern: What may stand between the parts of JSON, such as "[ \\n]{0,8}". By default there
            is one space after each comma and colon, and no other.
    """

    json: Any = None
    json_object: bool | None = None
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None
    whitespace_pattern: str | None = None

    def __post_init__(self) -> None:
        given = [
            kind for kind in KINDS if getattr(self, kind) is not None and getattr(self, kind) is not False
        ]
        if len(given) != 1:
            raise refusal(
                f"structured_outputs needs exactly one of {', '.join(KINDS)}; got {given or 'none'}."
            )
        for name in ("regex", "grammar", "whitespace_pattern"):
            if not isinstance(getattr(self, name), str | None):
                raise refusal(f"{name} must be text, got {quote(getattr(self, name))}.")
        if self.json_object not in (None, True, False):
            raise refusal(f"json_object must be True, got {quote(self.json_object)}.")
        is_list = isinstance(self.choice, list | tuple) and all(isinstance(each, str) for each in self.choice)
        if self.choice is not None and not (is_list and self.choice):
            raise refusal(f"choice must be a list of one or more texts, got {quote(self.choice)}.")
        if self.json is not None:
            object.__setattr__(self, "json", _read_schema(self.json))


def read_structured_outputs(given: object) -> StructuredOutputsParams | None:
    """JSON has them as an object, in which null means not given."""
    if isinstance(given, StructuredOutputsParams | None):
        return given
    if not isinstance(given, Mapping):
        raise refusal(f"structured_outputs must be a StructuredOutputsParams, got {quote(given)}.")
    return StructuredOutputsParams(**{str(key): value for key, value in given.items() if value is not None})


def read_response_format(given: object) -> StructuredOutputsParams | None:
    """OpenAI's field. The Responses API has the schema beside the type, and the others one level down."""
    fields = given if isinstance(given, dict) else {}
    described = fields.get("json_schema", fields)
    if fields.get("type") == "text":
        return None
    if fields.get("type") == "json_object":
        return StructuredOutputsParams(json_object=True)
    if (
        fields.get("type") == "json_schema"
        and isinstance(described, dict)
        and described.get("schema") is not None
    ):
        return StructuredOutputsParams(json=described["schema"])
    raise refusal(
        'response_format must be {"type": "text"}, {"type": "json_object"} or {"type": "json_schema", '
        f'"json_schema": {{"schema": ...}}}}; got {quote(given)}.'
    )


def refusal(message: str) -> InvalidInputError:
    return InvalidInputError(message, argument="structured_outputs")


def _read_schema(given: Any) -> dict[str, Any]:
    if isinstance(given, type) and hasattr(given, "model_json_schema"):
        given = given.model_json_schema()
    if isinstance(given, str):
        try:
            given = json.loads(given.removeprefix("\ufeff"))
        except (ValueError, RecursionError) as error:
            raise refusal(f"The schema is not valid JSON: {error}.") from None
    if given is not True and not isinstance(given, Mapping):
        raise refusal(f"A JSON schema must be an object, got {quote(given)}.")
    return {} if given is True else dict(given)
