"""A format is a few strings. The parser reads what they describe, and the grammar enforces it."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

CALL, END_CALL = "<tool_call>", "</tool_call>"
DSML = "｜DSML｜"


class NamedJson(NamedTuple):
    """A call is `before`, the name, `between`, the arguments as JSON, and `after`."""

    before: str
    between: str
    after: str
    is_numbered: bool = False  # the name ends in a colon and the call's number


class Tags(NamedTuple):
    """A call has tags for its name and for each argument, whose value is JSON or, for text, the bare text."""

    function: str
    after_name: str
    parameter: str
    after_key: str
    end_parameter: str
    end_function: str
    after_text_key: str = ""  # in place of `after_key`, if the format says which values are text


@dataclass(frozen=True)
class CallFormat:
    """A group of calls is an opener, `start`, the calls with a `separator` between them, and `end`.

    White space in these strings is what the model was trained on. The parser takes any.
    """

    name: str  # as vLLM's --tool-call-parser has it
    sign: str  # a pattern by which a prompt with tools shows that it asks for this format
    openers: tuple[str, ...]
    start: str
    separator: str | None  # None if each call is a group of its own
    end: str
    call: str | NamedJson | Tags  # with a string, a call is JSON with "name" and that key
    is_bare: bool = False  # the calls are the whole answer, and may come without an opener

    @property
    def tags(self) -> set[str]:
        """Those that a vocabulary may have as special tokens."""
        parts = [*self.openers, self.end, *(part for part in self.call if isinstance(part, str))]
        return {tag for part in parts for tag in re.findall("<[^<>]+>", part)}

    def write_json(self, calls: Sequence[Mapping[str, Any]]) -> str:
        """One group, for a template that does not show the calls of earlier turns."""
        assert self.separator and isinstance(self.call, str)
        objects = ({"name": call["name"], self.call: call["arguments"]} for call in calls)
        written = self.separator.join(json.dumps(each, ensure_ascii=False) for each in objects)
        return f"{self.openers[0]}{self.start}{written}{self.end}"


_QWEN = Tags("<function=", ">\n", "<parameter=", ">\n", "\n</parameter>\n", "</function>")
_GLM45 = Tags("", "\n", "<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>\n", "")
_GLM47 = Tags(*(tag.replace("\n", "") for tag in _GLM45))
_DSML = Tags(
    f'<{DSML}invoke name="',
    '">\n',
    f'<{DSML}parameter name="',
    '" string="false">',
    f"</{DSML}parameter>\n",
    f"</{DSML}invoke>",
    '" string="true">',
)
_V31 = NamedJson("<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>")
_V3 = NamedJson(f"{_V31.before}function{_V31.between}", "\n```json\n", f"\n```{_V31.after}")
_KIMI = NamedJson("<|tool_call_begin|>functions.", "<|tool_call_argument_begin|>", "<|tool_call_end|>", True)
_CALLS, _END_CALLS = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
_SECTION, _END_SECTION = "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"
_BLOCK, _END_BLOCK = f"<{DSML}function_calls>", f"</{DSML}function_calls>"
_FORMATS = (
    CallFormat("qwen3_coder", rf"{CALL}\s*{_QWEN.function}", (CALL,), "\n", None, f"\n{END_CALL}", _QWEN),
    CallFormat("glm45", r"</arg_key>\s+<arg_value>", (CALL,), "", None, END_CALL, _GLM45),
    CallFormat("glm47", "</arg_key><arg_value>", (CALL,), "", None, END_CALL, _GLM47),
    CallFormat("deepseek_v32", _BLOCK, (_BLOCK,), "\n", "\n", f"\n{_END_BLOCK}", _DSML),
    CallFormat("deepseek_v3", _V3.before, (_CALLS,), "", "\n", _END_CALLS, _V3),
    CallFormat("deepseek_v31", _V31.before, (_CALLS,), "", "", _END_CALLS, _V31),
    CallFormat("kimi_k2", re.escape(_SECTION), (_SECTION,), "", "", _END_SECTION, _KIMI),
    CallFormat("hermes", rf"{CALL}\s*\{{", (CALL,), "\n", None, f"\n{END_CALL}", "arguments"),
    CallFormat("granite", r"<\|tool_call\|>", ("<|tool_call|>", CALL), "[", ", ", "]", "arguments"),
    CallFormat(
        "llama3_json", '"parameters": dictionary', ("<|python_tag|>",), "", "; ", "", "parameters", True
    ),
)
FORMATS = {form.name: form for form in _FORMATS} | {"qwen3_xml": _FORMATS[0]}
CALL_TAGS = frozenset({DSML}.union(*(form.tags for form in _FORMATS)))


def format_asked_by(prompt: str) -> CallFormat | None:
    return next((form for form in _FORMATS if re.search(form.sign, prompt)), None)
