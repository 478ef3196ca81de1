"""What some templates leave to their callers when a conversation has tools."""

import json
from typing import Any

from ascend_llm.checkpoint.text.calls.formats import CallFormat, NamedJson

Messages = list[dict[str, Any]]


def with_numbered_calls(messages: Messages) -> Messages:
    """Kimi's template prints each call's id, which the model takes to be its function and its number."""
    numbered, count, ids = [], 0, dict[object, str]()
    for message in map(dict, messages):
        calls = []
        for call in message.get("tool_calls", ()):
            ids[call.get("id")] = own = f"functions.{call.get('function', call)['name']}:{count}"
            calls.append(call | {"id": own})
            count += 1
        if calls:
            message["tool_calls"] = calls
        if message["role"] == "tool" and message.get("tool_call_id") in ids:
            message["tool_call_id"] = ids[message.get("tool_call_id")]
        numbered.append(message)
    return numbered


def with_tools_in_system_message(
    messages: Messages, tools: list[dict[str, Any]], form: CallFormat
) -> Messages:
    """The templates of DeepSeek-V3 and V3.1 show calls and their results, but never the tools."""
    assert isinstance(form.call, NamedJson)
    sections = ["## Tools\nThese tools are available:"]
    for function in (tool.get("function", tool) for tool in tools):
        parameters = json.dumps(function.get("parameters", {}), ensure_ascii=False)
        description = function.get("description", "")
        sections.append(f"### {function.get('name')}\nDescription: {description}\n\nParameters: {parameters}")
    before, between, after, _ = form.call
    example = f"{form.openers[0]}{before}NAME{between}ARGUMENTS{after}{form.end}"
    sections.append(f"To use a tool, write exactly this, with its name and its arguments as JSON:\n{example}")
    text = "\n\n".join(sections)
    if messages[0]["role"] == "system" and isinstance(messages[0]["content"], str):
        return [messages[0] | {"content": f"{messages[0]['content']}\n\n{text}"}, *messages[1:]]
    return [{"role": "system", "content": text}, *messages]
