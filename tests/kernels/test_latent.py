import numpy as np
import pytest

from ascend_llm import _C
from tests.kernels.arrays import (
    PANEL,
    as_multiplied,
    assert_same_bits,
    assert_within,
    ints,
    nans,
    narrow,
    normal,
    round_up,
    softmax,
    unset,
    widen,
)
from tests.kernels.test_attention import pack_words, random_tree

HEADS, SIZES = 7, (40, 6, 20)  # a latent, a rotary key and an index key


class Text:
    """One sequence on shuffled pages, with NaN in the slots that are not written."""

    def __init__(self, kernels, rng, dtype, keys, queries, *, tree=False):
        pages = round_up(keys, PANEL) // PANEL
        self.table = ints([rng.permutation(pages + 1)[:pages]])
        slots = ints(self.table[0, np.arange(keys) // PANEL] * PANEL + np.arange(keys) % PANEL)
        self.caches, self.keys = [], []
        for size in SIZES:
            cache, rows = nans(pages + 1, PANEL, round_up(size, PANEL), dtype=dtype), normal(rng, keys, size)
            cache[..., size:] = 0
            kernels.write_rows(rows, slots, cache)
            self.caches.append(cache)
            self.keys.append(widen(narrow(rows, dtype)))
        self.queries, self.weights = (
            [normal(rng, queries, HEADS, size) for size in SIZES],
            normal(rng, queries, HEADS),
        )
        own = random_tree(rng, queries) if tree else np.tri(queries, dtype=bool)
        self.visible = np.hstack([np.ones((queries, keys - queries), bool), own])
        self.layout = self.table, ints([queries]), ints([keys]), pack_words(own, 2) if tree else None

    def attend(self, kernels, selected=None):
        out = nans(*self.queries[0].shape)
        kernels.latent_attention(*self.queries[:2], *self.caches[:2], *self.layout, selected, 0.2, out)
        return out

    def select(self, kernels, most):
        selected = unset(len(self.weights), most)
        kernels.select_keys(self.queries[2], self.weights, self.caches[2], *self.layout, selected)
        return selected


@pytest.mark.parametrize(("keys", "queries", "tree"), [(1, 1, False), (40, 40, False), (1100, 9, True)])
@pytest.mark.parametrize("most", [None, 5, 600])
def test_attention_over_the_best_keys(kernels, rng, dtype, instruction_set, keys, queries, tree, most):
    text = Text(kernels, rng, dtype, keys, queries, tree=tree)
    selected = text.select(kernels, most) if most else None
    out = text.attend(kernels, selected)
    query, rotary, index = (as_multiplied(each, instruction_set, dtype) for each in text.queries)
    for token, sees in enumerate(text.visible):
        latents, rotary_keys, index_keys = (each[sees] for each in text.keys)
        if most:
            scores = text.weights[token] @ np.maximum(index[token] @ index_keys.T, 0)
            best = np.sort(np.argsort(-scores, kind="stable")[:most])
            assert selected[token].tolist() == [*best, *[-1] * (most - len(best))]
            latents, rotary_keys = latents[best], rotary_keys[best]
        shares = softmax(0.2 * (query[token] @ latents.T + rotary[token] @ rotary_keys.T))
        assert_within(out[token], shares @ latents, 1e-5)


def test_a_token_has_the_same_bits_in_a_prompt_and_alone_on_any_threads(kernels, rng, dtype, instruction_set):
    text = Text(kernels, rng, dtype, 1100, 20)
    whole = text.attend(kernels, text.select(kernels, 700))
    text.queries, text.weights = [each[4:5] for each in text.queries], text.weights[4:5]
    text.layout = text.table, ints([1]), ints([1085]), None
    for other in (kernels, _C.Kernels(instruction_set, 3)):
        assert_same_bits(text.attend(other, text.select(other, 700)), whole[4:5])


@pytest.mark.parametrize("renormalize", [False, True])
def test_sigmoid_gating_chooses_by_biased_scores_and_weighs_without_the_bias(kernels, rng, renormalize):
    logits, bias = normal(rng, 30, 24), normal(rng, 24)
    logits[-1, 5] = np.nan
    weights, ids = nans(30, 4), unset(30, 4)
    kernels.sigmoid_gating(logits, bias, 4, 2, renormalize, 2.5, weights, ids)
    for row, own_weights, own_ids in zip(logits[:-1].astype(np.float64), weights, ids, strict=False):
        shares = 1 / (1 + np.exp(-row))
        by_group = (shares + bias).reshape(4, 6)
        by_group[np.argsort(np.sort(by_group)[:, -2:].sum(1))[:2]] = -np.inf
        best = np.argsort(-by_group.ravel())[:4]
        assert own_ids.tolist() == best.tolist()
        assert_within(own_weights, 2.5 * shares[best] / (shares[best].sum() if renormalize else 1), 1e-6)
    assert np.isnan(weights[-1]).all()
