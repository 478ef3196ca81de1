"""What both endpoints do to turn a body into completions."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, Generic

from ascend_llm.engine.memory_budget import MemoryBudget
from ascend_llm.engine.params import over_defaults
from ascend_llm.engine.request import Completion
from ascend_llm.errors import InvalidInputError, PromptTooLongError
from ascend_llm.server.async_engine import AsyncEngine
from ascend_llm.server.errors import ApiError
from ascend_llm.server.reply import Reply
from ascend_llm.server.schema import B
from ascend_llm.server.settings import Settings


class Endpoint(ABC, Generic[B]):
    BODY: type[B]
    PROMPT_FIELD: str

    def __init__(self, engine: AsyncEngine, settings: Settings) -> None:
        self._settings, self._llm, self._inputs = settings, engine.llm, engine.engine.inputs
        self._tokenizer = engine.llm.get_tokenizer()

    def count_choices(self, body: B) -> int:
        return body.n

    def open_reply(self, body: B, budget: MemoryBudget) -> Reply:
        """Formats, tokenises and checks. It is slow for the loop's thread."""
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
            is_field = (error.argument or "").partition("[")[0] in self.BODY.model_fields
            field = error.argument if is_field else self.PROMPT_FIELD
            raise ApiError(400, str(error), field) from None

    @abstractmethod
    def _open_reply(self, body: B, budget: MemoryBudget) -> Reply: ...

    def _prepare(
        self, prompt: Mapping[str, Any], sampling: Mapping[str, Any], budget: MemoryBudget
    ) -> list[Completion]:
        params = over_defaults(self._llm.get_default_sampling_params(), sampling)
        return self._inputs.prepare(prompt, params, budget)


def check_model(name: str, settings: Settings) -> None:
    if name and name != settings.served_model_name:
        message = f"The model {name!r:.100} is not served here. Ask for {settings.served_model_name!r}."
        raise ApiError(404, message, "model", "model_not_found")
