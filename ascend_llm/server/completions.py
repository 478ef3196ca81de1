"""/v1/completions"""

from ascend_llm.checkpoint.text.tokenizer import Tokenizer
from ascend_llm.engine.detokenizer import OutputText
from ascend_llm.engine.outputs import StreamDelta, TokenLogprobs
from ascend_llm.engine.request import Completion
from ascend_llm.errors import InvalidInputError
from ascend_llm.server import logprobs
from ascend_llm.server.encoding import Json
from ascend_llm.server.endpoint import Endpoint
from ascend_llm.server.reply import Reply
from ascend_llm.server.schema import CompletionBody


class Completions(Endpoint[CompletionBody]):
    BODY, PROMPT_FIELD = CompletionBody, "prompt"

    def count_choices(self, body: CompletionBody) -> int:
        return body.n * len(body.prompt)

    def _open_reply(self, body: CompletionBody) -> Reply:
        # The step that reads a prompt yields a token in any case. For max_tokens 0, the reply drops it.
        sampling = body.sampling() | {"max_tokens": max(1, body.max_tokens), "logprobs": body.logprobs}
        if body.echo and body.logprobs is not None:
            sampling["prompt_logprobs"] = max(body.logprobs, body.prompt_logprobs or 0)
        completions = []
        for index, given in enumerate(body.prompt):
            try:
                completions += self._prepare(self._read_prompt(given, body), sampling)
            except InvalidInputError as error:
                message = f"Prompt {index}: {error}" if index else str(error)
                raise InvalidInputError(message, argument=error.argument) from None
        return CompletionReply(self._settings.served_model_name, body, completions, self._tokenizer)

    def _read_prompt(self, given: str | list[int], body: CompletionBody) -> Json:
        if not isinstance(given, str):
            return {"prompt_token_ids": given}
        self._check_characters([given])
        tokens = self._tokenizer.encode(given, add_special_tokens=body.add_special_tokens)
        return {"prompt": given, "prompt_token_ids": tokens}


class CompletionReply(Reply):
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "cmpl", "text_completion", "text_completion"

    def __init__(
        self, model: str, body: CompletionBody, completions: list[Completion], tokenizer: Tokenizer
    ) -> None:
        super().__init__(model, body, completions)
        self._tokenizer, self._echoes, self._generates = tokenizer, body.echo, body.max_tokens > 0
        self._started: set[int] = set()
        self._echoed = [self._echo(first) if body.echo else "" for first in completions[:: body.n]]
        self._texts: dict[int, OutputText] = {}  # built again token by token, for the offsets

    def _echo(self, completion: Completion) -> str:
        request = completion.request
        return request.prompt or self._tokenizer.decode(request.prompt_token_ids, skip_special_tokens=False)

    def _choices(self, delta: StreamDelta) -> list[Json]:
        if not self._generates:
            delta.text, delta.token_ids, delta.finish_reason = "", [], "length"
            delta.logprobs = delta.logprobs and []
        index, echoes = delta.index, self._echoes and delta.index not in self._started
        self._started.add(index)
        text = self._echoed[index // self._n] + delta.text if echoes else delta.text
        scores = None if delta.logprobs is None else self._logprobs(delta, echoes)
        if not (text or scores or delta.finish_reason):
            return []
        choice = {"index": index, "text": text, "logprobs": scores, "finish_reason": delta.finish_reason}
        return [choice | self._prompt_logprobs(index)]

    def _logprobs(self, delta: StreamDelta, echoes: bool) -> Json:
        first, echoed = self._first_of_prompt(delta.index), self._echoed[delta.index // self._n]
        prompt, offsets = first.request.prompt_token_ids, []
        if delta.index not in self._texts:
            self._texts[delta.index] = OutputText(
                self._tokenizer, prompt, (), first.params.skip_special_tokens
            )
        for token in delta.token_ids:
            offsets.append(len(echoed) + len(self._texts[delta.index].text))
            self._texts[delta.index].add(token)
        tokens, entries = delta.token_ids, list[TokenLogprobs | None](delta.logprobs or ())
        if echoes:
            tokens, entries = prompt + tokens, (first.prompt_logprobs or []) + entries
            offsets = logprobs.offsets_in_prompt(self._tokenizer, prompt, echoed) + offsets
        return logprobs.for_completion(self._tokenizer, tokens, entries, offsets)
