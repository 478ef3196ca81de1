"""What the endpoints do to turn a body into completions. Batch jobs use them too."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, Generic

from ascend_llm.api.llm import LLM, engine_of
from ascend_llm.checkpoint.text.reasoning import effort_variables
from ascend_llm.engine.memory_budget import MemoryBudget
from ascend_llm.engine.params import over_defaults
from ascend_llm.engine.request import Completion
from ascend_llm.errors import InvalidInputError, PromptTooLongError
from ascend_llm.server.encoding import Json
from ascend_llm.server.errors import ApiError
from ascend_llm.server.reply import Reply
from ascend_llm.server.schema import B, ChatBody
from ascend_llm.server.settings import Settings


class Endpoint(ABC, Generic[B]):
    BODY: type[B]
    PROMPT_FIELD: str

    def __init__(self, llm: LLM, settings: Settings) -> None:
        self._settings, self._llm, self._inputs = settings, llm, engine_of(llm).inputs
        self._tokenizer = llm.get_tokenizer()

    def open_reply(self, body: B, budget: MemoryBudget) -> Reply | Json:
        """Formats, tokenises and checks. It is slow for the loop's thread. JSON is a reply that is ready."""
        try:
            return self._open_reply(body, budget)
        except PromptTooLongError as error:
            # Client libraries know this error by the first sentence.
            message = (
                f"This model's maximum context length is {self._llm.max_model_len} tokens. The prompt has "
                f"{error.size}, which leaves no room for output. Shorten it."
            )
            raise ApiError(400, message, self.PROMPT_FIELD, "context_length_exceeded") from None
        except InvalidInputError as error:
            field = body.field_for(error.argument) or ""
            is_field = field.partition("[")[0] in self.BODY.model_fields
            raise ApiError(400, str(error), field if is_field else self.PROMPT_FIELD) from None

    @abstractmethod
    def _open_reply(self, body: B, budget: MemoryBudget) -> Reply | Json: ...

    def _prepare(
        self, prompt: Mapping[str, Any], sampling: Mapping[str, Any], budget: MemoryBudget
    ) -> list[Completion]:
        params = over_defaults(self._llm.get_default_sampling_params(), sampling)
        return self._inputs.prepare(prompt, params, budget)

    def _chat_prompt(self, body: ChatBody) -> Json:
        template, parser = self._settings.chat_template, self._settings.tool_call_parser
        if not (template or self._llm.has_chat_template):
            raise InvalidInputError(
                "This model has no chat template. Use /v1/completions, or --chat-template."
            )
        tools = [] if body.tool_choice == "none" else body.tools
        has_calls = tools or any(message.get("tool_calls") for message in body.messages)
        if has_calls and not self._inputs.prompt_builder.call_format(template, parser):
            message = (
                "This model's chat template asks for no form of tool call that this server reads. Leave "
                "tools and tool_calls out, serve a model such as Qwen3, or name a --tool-call-parser."
            )
            raise ApiError(400, message, "tools" if tools else self.PROMPT_FIELD, "unsupported_parameter")
        variables = self._settings.template_variables | effort_variables(body.reasoning_effort)
        return self._llm.chat_prompt(
            body.messages,
            chat_template=template,
            add_generation_prompt=body.add_generation_prompt,
            continue_final_message=body.continue_final_message,
            tools=tools or None,
            chat_template_kwargs=variables | body.chat_template_kwargs,
            tool_choice=body.tool_choice,
            parallel_tool_calls=body.parallel_tool_calls,
            tool_call_parser=parser,
        )


def check_model(name: str, settings: Settings) -> None:
    if name and name != settings.served_model_name:
        message = f"The model {name!r:.100} is not served here. Ask for {settings.served_model_name!r}."
        raise ApiError(404, message, "model", "model_not_found")
