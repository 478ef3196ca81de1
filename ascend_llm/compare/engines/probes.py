"""The requests that put an engine into each condition.

A first request has a prompt of its own, so that no prefix cache can have it.
"""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ascend_llm.checkpoint.text.prompts import PromptBuilder
from ascend_llm.compare.engines.subject import Reply, Request, Subject

ALONE, BATCH, REPEATED, RUN_TO_RUN = "alone", "batch", "repeated prefix", "run to run"
SAMPLER, TOKENIZER, TEMPLATE = "sampler", "tokenizer", "chat template"

DECODED = 12
DEFAULT_LENGTH = 640  # past the usual chunk of 512
SHORTEST_LENGTH = 16
PAGE_EDGES = (16, 32, 64, 128, 256)  # some answer crosses each
SHORT_LENGTHS = (4, 6, 8, 9, 10)
BATCH_LENGTHS = (5, 9, 13, 18, 24, 31, 45, 70)
RUNS = 10  # if they part at the first token, those tokens alone must be enough to judge
RUNGS, DRAWS = 16, 24
TEMPERATURE, TOP_P = 0.5, 0.3

NAMES = ("Ada", "Bo", "Chen", "Dara", "Emil", "Fatima", "Goran", "Hana", "Ivo", "Jun", "Kofi", "Lena")
PLACES = ("Lima", "Oslo", "Wuhan", "Cairo", "Perth", "Quito", "Riga", "Seoul", "Tunis", "York")
GOODS = ("lamps", "books", "apples", "tickets", "chairs", "maps", "coins", "letters", "shoes", "clocks")
SENTENCES = (
    "{name} bought {count} {goods} in {place}.",
    "In {place}, it was {name} who asked for {count} {goods}.",
    "How many {goods} did {name} take to {place}? There were {count}.",
)
TEXTS = (
    "Hello, world! It's 3:45pm on 2024-06-01, and   I'm",
    "\n\ndef f(x):\n\treturn x ** 2  # 12345\r\n",
    " 昇腾 naïve cafe\u0301 \uff21\uff22 🙂 Straße is",
)
QUESTION = {"role": "user", "content": "Name three rivers."}
TURNS = (("system", "Be brief."), ("user", "Hi"), ("assistant", "Hello!"))
CONVERSATIONS = ([QUESTION], [*({"role": role, "content": text} for role, text in TURNS), QUESTION])


@dataclass(frozen=True)
class Exchange:
    traffic: str
    reply: Reply
    rounds: Sequence[Sequence[Request]]  # what must be sent to get it again
    number: int  # of its request, in the last of those rounds


class Prober:
    def __init__(self, subject: Subject, builder: PromptBuilder, vocab_size: int, seed: int) -> None:
        self._subject, self._builder, self._vocab_size = subject, builder, vocab_size
        self._random, self._exchanges = random.Random(seed), list[Exchange]()

    def run(self, length: int, own_prompt: tuple[int, ...] | None) -> list[Exchange]:
        """length: of the longest prompt. The user's own prompt is sent too."""
        lengths = [*SHORT_LENGTHS, *(edge - 4 for edge in PAGE_EDGES if 2 * edge <= length), length]
        prompts = [self._new_prompt(count) for count in lengths]
        firsts = [Request(prompt, DECODED, True) for prompt in filter(None, [own_prompt, *prompts])]
        for request in firsts:
            self._send(ALONE, [request])
        self._send(BATCH, [Request(self._new_prompt(min(count, length)), DECODED) for count in BATCH_LENGTHS])
        self._repeat(firsts[-1], firsts[-2])
        again = Request(self._new_prompt(min(44, length)), 5)
        for _ in range(RUNS):
            self._send(RUN_TO_RUN, [again], [again], [again])
        for temperature, top_p in [(TEMPERATURE, 1.0)] * 4 + [(1.0, TOP_P)] * 2:
            drawn = Request(
                self._new_prompt(8), DRAWS, False, temperature, top_p, self._random.getrandbits(31)
            )
            self._send(SAMPLER, [drawn])
        if self._subject.tokenizes and self._builder.tokenizer:
            self._send_texts()
        return self._exchanges

    def _repeat(self, longest: Request, shorter: Request) -> None:
        """Whole, with another ending, and cut at many places. Prompt logprobs would bypass the cache."""
        longest, shorter = (replace(request, scores_prompt=False) for request in (longest, shorter))
        for rung in range(RUNGS, 0, -1):
            cut = longest.prompt[: max(2, len(longest.prompt) * rung // RUNGS - 1)]
            self._send(REPEATED, [Request(cut, 1)], [longest])
        self._send(REPEATED, [shorter], [shorter])
        start = longest.prompt[: min(140, len(longest.prompt) - 8)]
        self._send(REPEATED, [Request(start + self._new_prompt(8)[1:], DECODED)], [longest])

    def _send_texts(self) -> None:
        for text in TEXTS:
            self._send(TOKENIZER, [Request(tuple(self._builder.encode(text)), 4, text=text)])
        for messages in CONVERSATIONS if self._builder.can_chat else ():
            try:
                ids = self._builder.chat_prompt(messages)["prompt_token_ids"]
            except ValueError:  # some templates take no system message
                continue
            self._send(TEMPLATE, [Request(tuple(ids), 6, messages=messages)])

    def _send(self, traffic: str, requests: list[Request], *before: list[Request]) -> None:
        replies = self._subject.send(requests)
        self._exchanges += [
            Exchange(traffic, reply, [*before, requests], n) for n, reply in enumerate(replies)
        ]

    def _new_prompt(self, length: int) -> tuple[int, ...]:
        """A few facts, told again and again, so that each token depends on distant ones."""
        choose = self._random.choice
        facts = [
            {
                "name": choose(NAMES),
                "place": choose(PLACES),
                "goods": choose(GOODS),
                "count": choose(range(1000)),
            }
            for _ in range(2 + length // 40)
        ]
        if self._builder.tokenizer is None:
            phrases = [self._random.choices(range(self._vocab_size), k=9) for _ in facts]
            return tuple(token for _ in range(length) for token in choose(phrases))[:length]
        sentences = " ".join(choose(SENTENCES).format(**choose(facts)) for _ in range(1 + length // 4))
        return tuple(self._builder.encode(f"{choose(range(100_000))}. {sentences}")[:length])
