import random
import sys
from random import Random

import numpy as np
import pytest

from ascend_llm.lookahead.config import LookaheadConfig
from ascend_llm.lookahead.jacobi import JacobiDrafter
from ascend_llm.lookahead.tree import ROOT, DraftTree

CONFIGS = [
    LookaheadConfig(*triple)
    for triple in [(1, 1, 0), (1, 2, 0), (2, 2, 1), (1, 3, 4), (4, 4, 0), (3, 3, 2), (5, 5, 5), (2, 7, 3)]
]


def full_draft(drafter, max_offset=None):
    tree = DraftTree(drafter.root_token, max_offset)
    drafter.add_window(tree)
    drafter.add_candidates(tree)
    return tree


def pooled(drafter, key):
    return [bytes(tail) for tail in drafter.pool.lookup(ord(key))]


def test_worked_example():
    drafter = JacobiDrafter(LookaheadConfig(3, 3, 2), b"we look at")
    drafter.window.rows = [tuple(b"xo"), tuple(b"an"), tuple(b"ds")]
    drafter.pool.insert(ord("t"), tuple(b"hi"))
    drafter.pool.insert(ord("t"), tuple(b"he"))

    tree = full_draft(drafter)
    assert bytes(tree.tokens) == b"toandshie"  # the two candidates share their "h"
    assert tree.offsets == [0, 1, 1, 2, 2, 3, 1, 2, 2]
    assert tree.parents == [-1, 0, 0, 2, 2, 4, 0, 6, 6]
    assert (tree.mask() @ (1 << np.arange(9))).tolist() == [1, 3, 5, 13, 21, 53, 65, 193, 321]

    argmax = b"hr.y.ue.m"
    accepted = tree.verify(argmax, max_moves=2)
    assert [node - 1 for node in accepted] == [5, 7]
    assert bytes(argmax[node] for node in (ROOT, *accepted)) == b"hem"

    drafter.advance_window(tree, argmax)
    assert [bytes(row) for row in drafter.window.rows] == [b"or", b"ny", b"su"]
    drafter.feed(b"hem")
    # Row 0's "or" is filed under the root, where it evicts "hi". TensorRT-LLM files it under "h".
    assert [pooled(drafter, key) for key in "thad"] == [[b"or", b"he"], [b"em"], [b"ny", b"th"], [b"su"]]


class FlatDrafter:
    """The algorithm with no trie and no tuning: a step is a list of (token, offset)."""

    def __init__(self, config, text, fillers, rows):
        self.n, self.g = config.ngram, config.guesses
        self.fillers, self.rows = [None, *fillers], [list(row) for row in rows]
        self.text, self.ngrams = [], []
        self.feed(text)

    def feed(self, tokens):
        for token in tokens:
            self.text.append(token)
            if len(self.text) >= self.n:
                self.ngrams.append(tuple(self.text[-self.n :]))

    def draft(self):
        """What each token of the step spells, from the root down."""
        n, fill = self.n, len(self.rows[0]) if self.rows else 0
        flat = [(token, 1 + index) for index, token in enumerate(self.fillers[fill : max(n - 2, 0)])]
        self.last_cells = []
        for i, row in enumerate(self.rows):
            flat += [(token, offset) for offset, token in enumerate(row, n - 1 - fill + i) if offset]
            self.last_cells.append(len(flat))
        newest = dict.fromkeys(ngram for ngram in reversed(self.ngrams) if ngram[0] == self.text[-1])
        for ngram in reversed(list(newest)[: self.g]):
            flat += [(token, offset) for offset, token in enumerate(ngram) if offset]
        spellings = [(self.text[-1],)]
        for token, offset in flat:
            parent = next(spelled for spelled in reversed(spellings) if len(spelled) == offset)
            spellings.append((*parent, token))
        return spellings

    def advance(self, argmax):
        for i, (row, cell) in enumerate(zip(self.rows, self.last_cells, strict=True)):
            row.append(argmax[cell])
            if len(row) == self.n:
                key = row.pop(0)
                self.ngrams.append((key if i else self.text[-1], *row))


@pytest.mark.parametrize("config", CONFIGS, ids=str)
@pytest.mark.parametrize("prompt_length", [1, 2, 30])
def test_drafts_equal_those_of_the_flat_algorithm(config, prompt_length):
    rng = Random(prompt_length)
    prompt = rng.choices(range(5), k=prompt_length)
    drafter = JacobiDrafter(config, prompt)
    flat = FlatDrafter(config, prompt, drafter.window.fillers, drafter.window.rows)
    for _ in range(40):
        tree, expected = full_draft(drafter), flat.draft()
        spellings = [tuple(np.array(tree.tokens)[row].tolist()) for row in tree.mask()]
        assert spellings == list(dict.fromkeys(expected))
        assert len(expected) <= config.max_tokens_per_step

        argmax = {spelled: rng.randrange(5) for spelled in spellings}
        drafter.advance_window(tree, [argmax[spelled] for spelled in spellings])
        flat.advance([argmax[spelled] for spelled in expected])
        emitted = rng.choices(range(5), k=rng.randint(1, config.ngram))
        drafter.feed(emitted)
        flat.feed(emitted)


def test_candidates_are_limited_by_guesses_and_not_by_the_window():
    drafter = JacobiDrafter(LookaheadConfig(1, 2, 3), b"abacadaea")
    assert [bytes(tail) for tail in drafter.candidates()] == [b"c", b"d", b"e"]


def test_the_window_moves_once_and_only_for_the_tree_it_was_added_to():
    drafter = JacobiDrafter(LookaheadConfig(2, 5, 2), [1])
    tree = full_draft(drafter)
    drafter.advance_window(DraftTree(1), [7])
    assert drafter.window.rows == [(1,), (1,)]
    for _ in range(2):
        drafter.advance_window(tree, [7] * len(tree))
        assert drafter.window.rows == [(1, 7), (1, 7)]


def test_the_window_depends_on_its_own_seed_alone():
    state = random.getstate()
    rows = [JacobiDrafter(LookaheadConfig(5, 5, 5), range(99), seed).window.rows for seed in (1, 1, 2)]
    assert rows[0] == rows[1] != rows[2]
    assert random.getstate() == state


def test_a_step_runs_as_many_lines_after_a_long_text_as_after_a_short_one():
    def lines_run(repeats):
        drafter, events = JacobiDrafter(LookaheadConfig(5, 5, 5), [*range(50)] * repeats), []
        drafter.window = JacobiDrafter(drafter.config, range(50)).window

        def trace(frame, event, argument):
            events.append(event)
            return trace

        previous = sys.gettrace()
        sys.settrace(trace)
        try:
            for token in range(10):
                tree = full_draft(drafter)
                drafter.advance_window(tree, [token] * len(tree))
                drafter.feed([token])
        finally:
            sys.settrace(previous)
        return len(events)

    assert lines_run(10) == lines_run(100)


END = 11


def toy_choice(context, position, seed):
    """A model that mostly counts in a circle. With a seed it samples, by the seed and the position."""
    noise = hash((*context, position, seed or 0))  # of all that is seen, so a wrong mask or cache shows
    if noise % 97 == 0:
        return END
    return noise % 7 if noise % (4 if seed else 9) == 0 else (context[-1] + 1) % 7


def decode_plainly(prompt, limit, seed):
    text = list(prompt)
    while len(text) < limit and text[-1] != END:
        text.append(toy_choice(text, len(text) - 1, seed))
    return text


def decode_ahead(config, prompt, limit, seed):
    """As an engine would: with a cache to compact, a length limit, and steps that leave out the window."""
    drafter, text, cache, steps = JacobiDrafter(config, prompt), list(prompt), list(prompt[:-1]), 0
    while len(text) < limit and text[-1] != END:
        length, steps = len(text), steps + 1
        tree = DraftTree(drafter.root_token, max_offset=limit - length - 1)
        if steps % 5:
            drafter.add_window(tree)
        drafter.add_candidates(tree)
        cache += tree.tokens
        inputs = [
            ([*cache[: length - 1], *np.array(cache[length - 1 :])[row].tolist()], length - 1 + offset)
            for row, offset in zip(tree.mask(), tree.offsets, strict=True)
        ]
        drawn = [toy_choice(context, position, seed) for context, position in inputs]
        accepted = tree.verify(drawn, {END})
        for depth, node in enumerate(accepted):
            cache[length + depth] = cache[length - 1 + node]
        del cache[length + len(accepted) :]
        text += [drawn[node] for node in (ROOT, *accepted)]
        assert cache == text[:-1]
        drafter.advance_window(tree, [toy_choice(context, position, None) for context, position in inputs])
        drafter.feed(text[length:])
    return text, steps


@pytest.mark.parametrize("config", CONFIGS, ids=str)
@pytest.mark.parametrize("seed", [None, 5], ids=["greedy", "sampled"])
def test_text_and_cache_equal_plain_decoding_at_every_limit(config, seed):
    all_tokens = all_steps = 0
    endings = set()
    for budget in range(1, 50):
        prompt = Random(budget).choices(range(7), k=1 + budget % 9)
        text, steps = decode_ahead(config, prompt, len(prompt) + budget, seed)
        assert text == decode_plainly(prompt, len(prompt) + budget, seed)
        all_tokens, all_steps = all_tokens + len(text) - len(prompt), all_steps + steps
        endings.add(text[-1] == END)
    assert endings == {True, False}  # both the end token and the limit were met
    if config.guesses:
        assert all_tokens > 1.2 * all_steps
