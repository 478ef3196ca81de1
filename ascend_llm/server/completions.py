"""/v1/completions"""

import itertools
from collections import deque
from collections.abc import Iterable

from ascend_llm.checkpoint.text.tokenizer import Tokenizer
from ascend_llm.engine.memory_budget import MemoryBudget
from ascend_llm.engine.outputs import StreamDelta, TokenLogprobs
from ascend_llm.engine.request import Completion
from ascend_llm.errors import InvalidInputError
from ascend_llm.server import logprobs
from ascend_llm.server.encoding import Json
from ascend_llm.server.endpoint import Endpoint
from ascend_llm.server.reply import ChoicesReply, Reply
from ascend_llm.server.schema import CompletionBody


class Completions(Endpoint[CompletionBody]):
    BODY, PROMPT_FIELD = CompletionBody, "prompt"

    def _open_reply(self, body: CompletionBody, budget: MemoryBudget) -> Reply:
        # The step that reads a prompt yields a token in any case. For max_tokens 0, the reply drops it.
        sampling = body.sampling() | {"max_tokens": max(1, body.max_tokens), "logprobs": body.logprobs}
        if body.echo and body.logprobs is not None:
            sampling["prompt_logprobs"] = max(body.logprobs, body.prompt_logprobs or 0)
        completions = []
        for index, given in enumerate(body.prompt):
            try:
                completions += self._prepare(self._read_prompt(given, body), sampling, budget)
            except InvalidInputError as error:
                if index:
                    error.args = (f"Prompt {index}: {error}",)
                raise
        return CompletionReply(self._settings.served_model_name, body, completions, self._tokenizer)

    def _read_prompt(self, given: str | list[int], body: CompletionBody) -> Json:
        if not isinstance(given, str):
            return {"prompt_token_ids": given}
        tokens = self._inputs.prompt_builder.encode(given, add_special_tokens=body.add_special_tokens)
        return {"prompt": given, "prompt_token_ids": tokens}


class TokenPlaces:
    """Holds back a stream's tokens until their text is reached: a stop string may yet cut it off."""

    def __init__(self, completion: Completion) -> None:
        assert completion.text is not None
        self._text = completion.text
        self._waiting: deque[tuple[int, TokenLogprobs]] = deque()
        self._sent_tokens = self._sent_characters = 0

    def take(self, delta: StreamDelta) -> list[tuple[int, TokenLogprobs, int]]:
        """The tokens to send with this delta's text, each with its log-probabilities and its offset."""
        self._waiting.extend(zip(delta.token_ids, delta.logprobs or (), strict=True))
        self._sent_characters += len(delta.text)
        placed = []
        while self._waiting and (offset := self._text.offset(self._sent_tokens)) <= self._sent_characters:
            placed.append((*self._waiting.popleft(), offset))
            self._sent_tokens += 1
        return placed


class CompletionReply(ChoicesReply):
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "cmpl", "text_completion", "text_completion"

    def __init__(
        self, model: str, body: CompletionBody, completions: list[Completion], tokenizer: Tokenizer
    ) -> None:
        super().__init__(model, body, completions)
        self._tokenizer, self._echoes, self._generates = tokenizer, body.echo, body.max_tokens > 0
        self._started: set[int] = set()
        self._echoed = [self._echo(first) if body.echo else "" for first in completions[:: body.n]]
        self._places = [TokenPlaces(completion) for completion in completions]

    def _echo(self, completion: Completion) -> str:
        request = completion.request
        return request.prompt or self._tokenizer.decode(request.prompt_token_ids, skip_special_tokens=False)

    def _choices(self, delta: StreamDelta) -> list[Json]:
        if not self._generates:
            delta.text, delta.token_ids, delta.finish_reason = "", [], "length"
            delta.logprobs = delta.logprobs and []
        index, begins = delta.index, delta.index not in self._started
        echoes = self._echoes and begins
        self._started.add(index)
        text = self._echoed[index // self._n] + delta.text if echoes else delta.text
        placed = [] if delta.logprobs is None else self._places[index].take(delta)
        if not (text or placed or echoes or delta.finish_reason or self._returns_ids):
            return []
        scores = None if delta.logprobs is None else self._logprobs(index, placed, echoes)
        choice = {"index": index, "text": text, "logprobs": scores, "finish_reason": delta.finish_reason}
        if self._returns_ids and begins:
            choice["prompt_token_ids"] = self.completions[index].request.prompt_token_ids
        return [choice | self._prompt_logprobs(index)]

    def _logprobs(self, index: int, placed: list[tuple[int, TokenLogprobs, int]], echoes: bool) -> Json:
        first, echoed = self._first_of_prompt(index), self._echoed[index // self._n]
        prompt = first.request.prompt_token_ids
        tokens = [token for token, _, _ in placed]
        entries: list[TokenLogprobs | None] = [entry for _, entry, _ in placed]
        offsets: Iterable[int] = [len(echoed) + offset for _, _, offset in placed]
        if echoes:
            tokens, entries = prompt + tokens, (first.prompt_logprobs or []) + entries
            offsets = itertools.chain(logprobs.offsets_in_prompt(self._tokenizer, prompt, echoed), offsets)
        return logprobs.for_completion(self._tokenizer, tokens, entries, offsets)
