"""An OpenAI API as the engine under test. A few tiny requests find out what it offers."""

import contextlib
import itertools
import json
import re
import shlex
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from ascend_llm.checkpoint.text.prompts import PromptBuilder
from ascend_llm.compare.engines.connection import KEY_VARIABLE, Connection, RefusalError
from ascend_llm.compare.engines.replies import ReplyReader
from ascend_llm.compare.engines.subject import TOP_LOGPROBS, Reply, Request, Subject
from ascend_llm.errors import InvalidInputError, quote

COMPLETIONS, CHAT = "/completions", "/chat/completions"
# Each is sent if the server takes it. The last ones turn off what its defaults may turn on.
OPTIONAL_FIELDS: tuple[dict[str, object], ...] = (
    {"return_token_ids": True},
    {"return_tokens_as_token_ids": True},
    {"repetition_penalty": 1},
    {"min_p": 0},
    {"top_k": -1},
)
PROMPT_SCORING: tuple[dict[str, object], ...] = ({"prompt_logprobs": TOP_LOGPROBS}, {"echo": True})
QUANTIZED_NAME = re.compile(
    r"(?i)(?<![a-z0-9])(w\d+a\d+|int[48]|fp[48]|awq|gptq|i?q\d_\w+|[48]-?bit)(?![a-z0-9])"
)


class Server(Subject):
    tokenizes = True

    def __init__(self, connection: Connection, builder: PromptBuilder, vocab_size: int, name: str) -> None:
        """name: of the model. If the server lists just one, that is asked in any case."""
        self._connection, self._builder, self.notes = connection, builder, []
        self._reader = ReplyReader(connection.url, builder.tokenizer, vocab_size)
        card = self._card(name)
        self._name, meta = str(card["id"]), card["meta"] if isinstance(card.get("meta"), dict) else {}
        self.description = f"the server {connection.url}, model {quote(self._name)}"
        limits = (card.get("max_model_len"), meta.get("n_ctx"))
        self.context_length = next((limit for limit in limits if isinstance(limit, int)), sys.maxsize)
        self.is_quantized = _says_quantized(card, meta)
        self._form, self._top, self._fields, self._scoring = (
            "ids",
            TOP_LOGPROBS,
            dict[str, object](),
            dict[str, object](),
        )
        self._find_what_it_offers()
        self.facts = {"url": connection.url, "prompts": self._form, "fields": [*self._fields, *self._scoring]}

    def send(self, requests: Sequence[Request]) -> list[Reply]:
        with ThreadPoolExecutor(len(requests)) as pool:
            try:
                return list(pool.map(self._ask, requests))
            except RefusalError as error:
                if requests[0].text is not None or requests[0].messages is not None:
                    return []
                advice = " If its context is short, lower --length." if len(requests[0].prompt) > 64 else ""
                raise InvalidInputError(f"{error}{advice}") from None

    def reproduce(self, rounds: Sequence[Sequence[Request]]) -> str:
        headers = "-H 'Content-Type: application/json'"
        headers += f' -H "Authorization: Bearer ${KEY_VARIABLE}"' if self._connection.has_key else ""
        lines = []
        for requests in rounds:
            for number, request in enumerate(requests, 1):
                route, body = self._body(self._in_its_form(request))
                url, data = self._connection.url + route, json.dumps(body, separators=(",", ":"))
                command = f"curl -s {shlex.quote(url)} {headers} -d {shlex.quote(data)}"
                lines.append(f"{command} -o request{number}.json &" if len(requests) > 1 else command)
            lines += ["wait"] if len(requests) > 1 else []
        return "\n".join(lines)

    def _card(self, name: str) -> dict[str, Any]:
        try:
            listing = self._connection.call("/models")
        except RefusalError:
            listing = {}
        listed = listing.get("data") if isinstance(listing, dict) else None
        cards = (
            [card for card in listed if isinstance(card, dict) and "id" in card]
            if isinstance(listed, list)
            else []
        )
        matching = [card for card in cards if card["id"] == name]
        if len(cards) > 1 and not matching:
            raise InvalidInputError(
                f"{self._connection.url} serves {quote([card['id'] for card in cards])}. Choose one with "
                "--served-model-name."
            )
        return dict((matching or cards or [{"id": name}])[0])

    def _find_what_it_offers(self) -> None:
        builder = self._builder
        trial = Request(
            tuple(builder.encode("One, two, three, four, five,")) if builder.tokenizer else (1, 2, 3, 4), 2
        )
        self._find_form(trial)
        for fields in OPTIONAL_FIELDS:
            before, self._fields = self._fields, self._fields | fields
            if not self._try(trial):
                self._fields = before
        if not ((reply := self._try(trial)) and reply.tokens):
            raise InvalidInputError(
                f"{self._connection.url} returns no logprobs of this model's tokens. Turn them on there."
            )
        if len(reply.logprobs[0]) == 1:
            self.notes.append("The server gives only the chosen token's logprob, so there is less to judge.")
        for fields in PROMPT_SCORING if self._form != "chat" else ():
            self._scoring = fields
            if (reply := self._try(replace(trial, scores_prompt=True))) and reply.prompt_logprobs:
                return
        self._scoring = {}
        self.notes.append(
            "The server gives no prompt logprobs, so prefill is judged only at each prompt's end."
        )

    def _find_form(self, trial: Request) -> None:
        refusals = []
        forms = ["ids", *["text"] * bool(self._builder.tokenizer), *["chat"] * self._builder.can_chat]
        for form, top in itertools.product(forms, (TOP_LOGPROBS, 1, 0)):
            self._form, self._top = form, top
            try:
                self._ask(trial)
            except RefusalError as error:
                refusals.append(error)
                continue
            if form != "ids":
                self.notes.append(f"The server takes no token ids, so prompts are sent as {form}.")
            return
        raise InvalidInputError(f"{refusals[0]} It must offer completions or chats, with logprobs.")

    def _try(self, request: Request) -> Reply | None:
        with contextlib.suppress(RefusalError):
            return self._ask(request)
        return None

    def _ask(self, request: Request) -> Reply:
        request = self._in_its_form(request)
        route, body = self._body(request)
        return self._reader.read(self._connection.call(route, body), request, echoed="echo" in body)

    def _in_its_form(self, request: Request) -> Request:
        if self._form == "ids" or request.text is not None or request.messages is not None:
            return request
        text = self._builder.require_tokenizer().decode(request.prompt)
        if self._form == "text":
            return replace(request, prompt=tuple(self._builder.encode(text)), text=text)
        messages = [{"role": "user", "content": text}]
        prompt = self._builder.chat_prompt(messages)["prompt_token_ids"]
        return replace(request, prompt=tuple(prompt), messages=messages)

    def _body(self, request: Request) -> tuple[str, dict[str, Any]]:
        body: dict[str, Any] = {"model": self._name, "max_tokens": request.max_tokens, **self._fields}
        body |= {"temperature": request.temperature, "top_p": request.top_p}
        body |= {} if request.seed is None else {"seed": request.seed}
        if request.messages is not None:
            top = {"top_logprobs": self._top} if self._top else {}
            return CHAT, body | {"logprobs": True, **top, "messages": request.messages}
        # An echo is told from the new tokens by its length.
        is_clear = "echo" not in self._scoring or len(request.prompt) > request.max_tokens
        body |= self._scoring if request.scores_prompt and is_clear else {}
        prompt = list(request.prompt) if request.text is None else request.text
        return COMPLETIONS, body | {"logprobs": self._top, "prompt": prompt}


def _says_quantized(card: dict[str, Any], meta: dict[str, Any]) -> bool:
    """llama.cpp gives the weights' size, and vLLM the checkpoint's path."""
    size, count = meta.get("size"), meta.get("n_params")
    if isinstance(size, int) and isinstance(count, int):
        return size < 1.6 * count
    return bool(card.get("quantized") or QUANTIZED_NAME.search(f"{card['id']} {card.get('root')}"))
