"""Writes the grammar of a whole answer for llguidance: any reasoning, and then tool calls or the text."""

import json
import re
from collections.abc import Mapping
from typing import Any, Literal

import llguidance
from llguidance.gbnf_to_lark import any_to_lark

from ascend_llm.checkpoint.text.calls.formats import FORMATS, CallFormat, NamedJson, Tags
from ascend_llm.checkpoint.text.calls.parameters import ANNOTATIONS, DEFINITIONS, Parameter
from ascend_llm.checkpoint.text.calls.tool_use import ToolUse
from ascend_llm.checkpoint.text.reasoning import END_THINK, THINK
from ascend_llm.engine.constraints.limits import LIMITS, check_size, cost_problem, describe
from ascend_llm.engine.constraints.params import StructuredOutputsParams, refusal
from ascend_llm.errors import InvalidInputError

Reasoning = Literal["open", "optional", "none"]
Schema = Mapping[str, Any]

ANY_TEXT, ANY_OBJECT = "/(?s:.*)/", {"type": "object"}
ANY_KEY = r'/[^<>"\n]+/'
NEWLINE = r'"\n"'
GAP = r"/\n{1,2}/?"  # after the reasoning
NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
# Fixed spacing makes more tokens certain, and keeps a model from writing blanks for ever.
SPACING = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
WHOLLY_ENFORCED = {"lenient": False, "coerce_one_of": False}
KEYWORDS_OF_TAGGED_CALLS = {
    "type",
    "properties",
    "required",
    "additionalProperties",
    *DEFINITIONS,
    *ANNOTATIONS,
}


def constrains_calls(tools: ToolUse) -> bool:
    return tools["is_required"] or any(function.get("strict") for function in tools["functions"].values())


def answer_grammar(
    structure: StructuredOutputsParams | None, tools: ToolUse | None, reasoning: Reasoning
) -> str:
    """Raises for a tool's schema that cannot be enforced. Other faults show when the result is compiled."""
    writer, answers = _Writer(), []
    if tools:
        form = FORMATS[tools["format"]]
        answers.append(writer.calls(form, tools, after_text=not (structure or tools["is_required"])))
    if tools and not tools["is_required"] and not structure:
        answers.append(writer.text_without_calls(form))
    elif structure and not (tools and tools["is_required"]):
        answers.append(writer.structure(structure))
    start = writer.rule(" | ".join(answers))
    if reasoning != "none":
        opening = _quoted(THINK) if reasoning == "optional" else ""
        thought = writer.rule(f"{opening} {ANY_TEXT} {_quoted(END_THINK)}", lazy=True)
        start = f"({thought} {GAP}){'?' if opening else ''} {start}"
    return writer.finish(start)


class _Writer:
    """Each method returns an expression in Lark's syntax. Users' schemas and grammars stay separate parts,
    so that their names and references cannot clash."""

    def __init__(self) -> None:
        self._rules: list[str] = []
        self._parts: list[dict[str, Any]] = []

    def finish(self, start: str) -> str:
        return json.dumps(
            {"grammars": [{"lark_grammar": "\n".join([f"start: {start}", *self._rules])}, *self._parts]}
        )

    def rule(self, body: str, *, lazy: bool = False) -> str:
        """A lazy rule ends where it first matches."""
        name = f"rule{len(self._rules)}"
        self._rules.append(f"{name}{'[lazy]' if lazy else ''}: {body}")
        return name

    def structure(self, given: StructuredOutputsParams) -> str:
        check_size([given.json, given.regex, given.choice, given.grammar, given.whitespace_pattern], refusal)
        if given.regex is not None:
            return self._part(lark_grammar=f"start: /{llguidance.regex_to_lark(given.regex, 'dw')}/")
        if given.choice is not None:
            return self._part(lark_grammar=f"start: {' | '.join(map(_quoted, given.choice))}")
        if given.grammar is not None:
            try:
                return self._part(lark_grammar=any_to_lark(given.grammar.removeprefix("\ufeff")))
            except Exception as error:  # the converter raises nothing narrower
                raise refusal(f"The grammar is neither Lark nor GBNF: {error!s:.300}") from None
        return self._json(ANY_OBJECT if given.json is None else given.json, given.whitespace_pattern)

    def calls(self, form: CallFormat, tools: ToolUse, *, after_text: bool) -> str:
        check_size([function.get("parameters") for function in tools["functions"].values()], _tools_refusal)
        call = self.rule(
            " | ".join(self._call(form, *each, tools["is_required"]) for each in tools["functions"].items())
        )
        # Llama's template refuses a turn with several calls.
        is_parallel = tools["is_parallel"] and not form.is_bare
        more = (
            f"({_quoted(form.separator or '')} {call})*" if is_parallel and form.separator is not None else ""
        )
        # The lexer never backs up, so an end that begins as the separator does must be two lexemes.
        shared = form.separator if form.separator and form.end.startswith(form.separator) else ""
        end = " ".join(map(_quoted, (shared, form.end.removeprefix(shared))))
        rest = self.rule(f"{_quoted(form.start)} {call} {more} {end}")
        first = opener = f"({' | '.join(map(_quoted, form.openers))})"
        if form.is_bare:
            first += "?"
        elif after_text:
            first = self.rule(f"{self._text_without(THINK)} {opener}", lazy=True)
        between = "" if form.name == "glm47" else NEWLINE
        return f"{first} {rest}" + (
            f" ({between} {opener} {rest})*" if is_parallel and form.separator is None else ""
        )

    def text_without_calls(self, form: CallFormat) -> str:
        """Where a call may follow text, the lazy rule that ends in its opener wins over this."""
        return self._text_without(THINK, *((*form.openers, "{") if form.is_bare else ()))

    def _text_without(self, *starts: str) -> str:
        """Any text that begins with none of these."""
        name, pattern = f"TEXT{len(self._rules)}", "|".join(map(re.escape, starts))
        self._rules.append(f"{name}: {ANY_TEXT} & ~/\\s*({pattern})(?s:.*)/")
        return name

    def _call(self, form: CallFormat, name: str, function: Schema, is_required: bool) -> str:
        """A tool that is not strict follows its schema in a required call, if that can be enforced."""
        schema = function.get("parameters") or NO_ARGUMENTS
        if function.get("strict") or is_required:
            problem = _problem_with(form, schema)
            if problem is None:
                return self._call_with(form, name, schema)
            if function.get("strict"):
                raise _tools_refusal(f"The strict tool {name!r:.80} cannot be enforced. {problem}")
        return self._call_with(form, name, None)

    def _call_with(self, form: CallFormat, name: str, schema: Schema | None) -> str:
        call = form.call
        if isinstance(call, Tags):
            if schema is None:
                endings = " | ".join(map(_quoted, filter(None, (call.after_key, call.after_text_key))))
                parameters = f"({_quoted(call.parameter)} {ANY_KEY} ({endings}) {self._any_value(call)})*"
            else:
                parameters = " ".join(
                    self._parameter(call, schema, key) for key in schema.get("properties", ())
                )
            opening = _quoted(call.function + name + call.after_name)
            return f"{opening} {parameters} {_quoted(call.end_function)}"
        arguments = self._json(ANY_OBJECT | dict(schema or {}))
        if isinstance(call, NamedJson):
            number = "/:[0-9]{1,4}/" if call.is_numbered else ""
            head = f"{_quoted(call.before + name)} {number} {_quoted(call.between)}"
            return f"{head} {arguments} {_quoted(call.after)}"
        # The lexer never backs up, so these must end where those of an answer in JSON would.
        lexemes = ("{", '"name"', ": ", _quoted(name), ", ", _quoted(call), ": ")
        return f'{" ".join(map(_quoted, lexemes))} {arguments} "}}"'

    def _parameter(self, tags: Tags, schema: Schema, key: str) -> str:
        parameter, end = Parameter(schema, key), _quoted(tags.end_parameter)
        as_json, as_text = (
            _quoted(tags.parameter + key + after)
            for after in (tags.after_key, tags.after_text_key or tags.after_key)
        )
        if not parameter.is_text:
            definitions = {name: schema[name] for name in DEFINITIONS if name in schema}
            as_in_python = ' | "True" | "False"' if parameter.is_flag else ""  # as Qwen's templates print it
            written = (
                f"{as_json} ({self._json({**definitions, 'allOf': [parameter.schema]})}{as_in_python}) {end}"
            )
        elif parameter.choices:
            written = f"{as_text} ({' | '.join(map(_quoted, parameter.choices))}) {end}"
        else:
            written = f"{as_text} {self._any_value(tags)}"
        if parameter.is_text and "null" in parameter.types and (parameter.choices or tags.after_text_key):
            written += f' | {as_json} "null" {end}'
        return f"({written})" + ("" if key in schema.get("required", ()) else "?")

    def _any_value(self, tags: Tags) -> str:
        value = self.rule(f"{ANY_TEXT} {_quoted(tags.end_parameter.strip())}", lazy=True)
        return f"{value} {NEWLINE}" if tags.end_parameter.endswith("\n") else value

    def _json(self, schema: Schema, whitespace_pattern: str | None = None) -> str:
        spacing = SPACING if whitespace_pattern is None else {"whitespace_pattern": whitespace_pattern}
        return self._part(json_schema={**schema, "x-guidance": spacing | WHOLLY_ENFORCED})

    def _part(self, **definition: object) -> str:
        name = f"part{len(self._parts)}"
        self._parts.append({"name": name, **definition})
        return f"@{name}"


def _problem_with(form: CallFormat, schema: object) -> str | None:
    """Why a tool's parameters cannot be enforced in this format."""
    if not isinstance(schema, Mapping) or schema.get("type", "object") != "object":
        return 'Its parameters must be a schema of "type": "object".'
    writer = _Writer()
    problem = _compile_problem(writer.finish(writer._json(schema)))
    if problem or not isinstance(form.call, Tags):
        return problem
    if other := schema.keys() - KEYWORDS_OF_TAGGED_CALLS:
        return f"This model writes a tag for each argument, so {min(other)!r:.60} cannot be at the top."
    if missing := set(schema.get("required", ())) - set(schema.get("properties", ())):
        return f'"required" has {min(missing)!r:.60}, which "properties" lacks.'
    writer = _Writer()
    return _compile_problem(writer.finish(writer._call_with(form, "f", schema)))


def _compile_problem(grammar: str) -> str | None:
    if problem := cost_problem(grammar):
        return problem
    is_error, messages = llguidance.LLMatcher.validate_grammar_with_warnings(grammar, limits=LIMITS)
    return describe(messages[0]) if is_error else None


def _tools_refusal(message: str) -> InvalidInputError:
    return InvalidInputError(message, argument="tools")


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
