"""Reads one call, as JSON or as tags, and passes its arguments on as JSON."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from ascend_llm.checkpoint.text.calls.arriving import ArrivingText, Reader, discard
from ascend_llm.checkpoint.text.calls.formats import END_CALL, NamedJson, Tags
from ascend_llm.checkpoint.text.calls.parameters import Parameter

ARGUMENT_KEYS = ("arguments", "parameters")
LABEL_KEYS = {"name", "type", "id"}
# A call is held until it is known to be valid, or until its arguments are longer than this.
HELD_CHARACTERS = 256


class OpenCall:
    """`begin` gets the name once the call is sent, which cannot be taken back. `more` gets its arguments."""

    def __init__(self, begin: Callable[[str], None], more: Callable[[str], None]) -> None:
        self._begin, self._more = begin, more
        self.name = self.held = ""
        self.is_sent = False

    def add(self, arguments: str) -> None:
        if self.is_sent:
            self._more(arguments)
            return
        self.held += arguments
        if self.name and len(self.held) > HELD_CHARACTERS:
            self.send()

    def send(self) -> None:
        if not self.is_sent:
            self.is_sent = True
            self._begin(self.name)
            self._more(self.held)


def read_json_call(text: ArrivingText, call: OpenCall, is_tool: Callable[[str], bool]) -> Reader[bool]:
    """Returns whether it is valid. Arguments can be sent early only if the name comes first."""
    if not (yield from text.take("{")):
        return False
    start, quoted = text.at - 1, ['"']
    keys = tuple(map(json.dumps, ARGUMENT_KEYS))
    if (
        (yield from text.take_all('"name"', ":", '"'))
        and (yield from text.rest_of_string(quoted.append))
        and (yield from text.take_all(",", keys, ":", "{"))
    ):
        name = _decoded("".join(quoted), str) or ""
        call.name = name if is_tool(name) else ""
        call.add("{")
        yield from text.rest_of_object(call.add, (END_CALL,))
    else:
        text.at = start + 1
    if not (yield from text.rest_of_object(discard, (END_CALL,))):
        return False
    if not call.is_sent:
        call.name, call.held = _name_and_arguments(text.text[start : text.at]) or ("", "")
    return bool(call.name) and is_tool(call.name)


def read_named_call(text: ArrivingText, call: OpenCall, form: NamedJson) -> Reader[bool]:
    """Returns whether it is valid."""
    # Kimi sometimes leaves out the word before the name.
    before, word = form.before.removesuffix("functions."), "functions." * form.is_numbered
    if not (yield from text.take(before)):
        return False
    name = (yield from _read_label(text, form.between)).removeprefix(word)
    call.name = re.sub(r":\d+$", "", name) if form.is_numbered else name
    if not call.name or not (yield from text.take("{")):
        return False
    call.add("{")
    stops = tuple(re.findall("<.*>", form.after))
    if not (
        (yield from text.rest_of_object(call.add, stops)) and (yield from text.take_all(*form.after.split()))
    ):
        return False
    return call.is_sent or _decoded(call.held, dict[str, msgspec.Raw]) is not None


def read_tagged_call(
    text: ArrivingText, call: OpenCall, tags: Tags, functions: Mapping[str, Mapping[str, Any]]
) -> Reader[bool]:
    """Returns whether it is valid."""
    if not (yield from text.take_all(*tags.function.split())):
        return False
    if not (name := (yield from _read_label(text, tags.after_name))):
        return False
    call.name, before = name, "{"
    while (yield from text.take(tags.parameter)):
        if not (
            key := (
                yield from _read_label(text, tags.after_key[0] if tags.after_text_key else tags.after_key)
            )
        ):
            return False
        call.add(f"{before}{json.dumps(key, ensure_ascii=False)}: ")
        before, parameter = ", ", Parameter(functions.get(name, {}).get("parameters"), key)
        if tags.after_text_key:  # the model's word outranks the schema
            as_text, as_json = (each[1:].strip() for each in (tags.after_text_key, tags.after_key))
            if not (kind := (yield from text.take(as_text, as_json))):
                return False
            parameter = Parameter({"properties": {key: {"type": "string"}}} if kind == as_text else None, key)
        if tags.after_key.endswith("\n"):
            yield from text.take("\n", after_space=False)
        if not (yield from _read_value(text, call, parameter, tags.end_parameter.rstrip())):
            return False
    if not (yield from text.take_all(*tags.end_function.split())):
        return False
    call.add("{}" if before == "{" else "}")
    return call.is_sent or _decoded(call.held, dict[str, msgspec.Raw]) is not None


def _read_label(text: ArrivingText, after: str) -> Reader[str]:
    """A name on one line. It ends at `after`, which is passed too, or if that is blank at any tag."""
    label, words = list[str](), after.replace("><", "> <").split()
    end = yield from text.until((words[0][0] if words else "<", "\n"), label.append)
    if end is None or (end == "\n" and words and after[0] != "\n"):
        return ""
    text.at -= len(end)
    return "".join(label).strip() if (yield from text.take_all(*words)) else ""


def _read_value(text: ArrivingText, call: OpenCall, parameter: Parameter, ending: str) -> Reader[bool]:
    tag = ending.strip()
    ends = (ending, tag)
    if parameter.is_text:
        nulls = (null + end for null in ("null", "None") for end in ends if "null" in parameter.types)
        if (yield from text.take(*nulls, after_space=False)):
            call.add("null")
            return True
        call.add('"')
        end = yield from text.until(ends, lambda piece: call.add(json.dumps(piece, ensure_ascii=False)[1:-1]))
        call.add('"' if end else "")
        return bool(end)
    written: list[str] = []
    # In a JSON string, the closing tag is only quoted. And what begins so is no Python, so it can be sent.
    beginnings = {"array": ('["', '[{"'), "object": ('{"',)}
    openings = [each for kind in beginnings if kind in parameter.types for each in beginnings[kind]]
    if opening := (yield from text.take(*openings)):
        text.at -= len(opening) - 1
        call.add(opening[0])
        return (yield from text.rest_of_object(call.add, (tag,))) and (yield from text.take_all(tag))
    if not (yield from text.until(ends, written.append)):
        return False
    call.add(parameter.to_json("".join(written)))
    return True


def _name_and_arguments(text: str) -> tuple[str, str] | None:
    """None unless a call can carry all that the text says. Numbers and repeated keys stay as written."""
    fields = _decoded(text, dict[str, msgspec.Raw]) or {}
    others = fields.keys() - LABEL_KEYS
    if "name" not in fields or len(others) > 1 or not others <= set(ARGUMENT_KEYS):
        return None
    try:
        if len(json.loads(text, object_pairs_hook=list, parse_int=str)) > len(fields):
            return None
    except RecursionError:
        return None
    name = _decoded(fields["name"], str)
    arguments = bytes(fields[others.pop()]).decode() if others else "{}"
    arguments = _decoded(arguments, str) or arguments  # an object inside a string, as OpenAI's API writes it
    return (name, arguments) if name and _decoded(arguments, dict[str, msgspec.Raw]) is not None else None


def _decoded(text: str | msgspec.Raw, kind: Any) -> Any:
    try:
        return msgspec.json.decode(text, type=kind)
    except (msgspec.DecodeError, ValueError, RecursionError):
        return None
