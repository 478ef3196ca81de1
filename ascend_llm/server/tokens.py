"""/tokenize and /detokenize, as vLLM has them."""

from pydantic import Field

from ascend_llm.engine.memory_budget import MemoryBudget
from ascend_llm.errors import InvalidInputError
from ascend_llm.server.encoding import Json
from ascend_llm.server.endpoint import Endpoint
from ascend_llm.server.errors import ApiError
from ascend_llm.server.schema import ChatBody, RequestBody, check_body

CHAT_FIELDS = {"messages", "tools", "add_generation_prompt", "continue_final_message", "chat_template_kwargs"}


class TokenizeBody(RequestBody):
    prompt: str | None = None
    add_special_tokens: bool | None = None  # by default only to a prompt, because a template has its own
    return_token_strs: bool = False
    messages: object = None
    tools: object = None
    add_generation_prompt: object = None
    continue_final_message: object = None
    chat_template_kwargs: object = None

    def check(self) -> None:
        if (self.prompt is None) != bool(self.model_fields_set & CHAT_FIELDS):
            raise ApiError(400, "Give either prompt, or messages with any chat options.", "prompt")


class Tokenize(Endpoint[TokenizeBody]):
    BODY, PROMPT_FIELD = TokenizeBody, "prompt"

    def _open_reply(self, body: TokenizeBody, budget: MemoryBudget) -> Json:
        encode = self._inputs.prompt_builder.encode
        if body.prompt is not None:
            tokens = encode(body.prompt, add_special_tokens=body.add_special_tokens is not False)
        else:
            prompt = self._chat_prompt(
                check_body(ChatBody, {name: getattr(body, name) for name in CHAT_FIELDS})
            )
            tokens = encode(prompt["prompt"]) if body.add_special_tokens else prompt["prompt_token_ids"]
        texts = map(self._tokenizer.decode_token, tokens) if body.return_token_strs else None
        return {
            "count": len(tokens),
            "max_model_len": self._llm.max_model_len,
            "tokens": tokens,
            "token_strs": texts,
        }


class DetokenizeBody(RequestBody):
    tokens: list[int] = Field(fail_fast=True)


class Detokenize(Endpoint[DetokenizeBody]):
    BODY, PROMPT_FIELD = DetokenizeBody, "tokens"

    def _open_reply(self, body: DetokenizeBody, budget: MemoryBudget) -> Json:
        if len(body.tokens) > self._llm.max_model_len:
            raise InvalidInputError(
                f"tokens may have at most {self._llm.max_model_len} ids. Send them in parts."
            )
        self._inputs.check_vocabulary(body.tokens or [0], "tokens")
        return {"prompt": self._tokenizer.decode(body.tokens, skip_special_tokens=False)}
