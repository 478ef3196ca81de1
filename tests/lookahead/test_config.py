import dataclasses
import itertools

import numpy as np
import pytest

from ascend_llm.errors import InvalidInputError
from ascend_llm.lookahead.config import LookaheadConfig


@pytest.mark.parametrize(
    ("triple", "resources", "words"),
    [
        ((5, 5, 5), (40, 5, 39, 4), 2),
        ((7, 7, 7), (84, 7, 83, 6), 3),
        ((7, 7, 9), (96, 7, 95, 6), 3),
        ((1, 2, 0), (1, 2, 0, 1), 1),
        ((3, 2, 1), (4, 2, 3, 1), 1),
        ((1, 3, 1), (4, 3, 3, 2), 1),
        ((1, 2, 3), (4, 2, 3, 1), 1),
        ((1, 2, 1), (2, 2, 1, 1), 1),
        ((1, 1, 0), (1, 1, 0, 0), 1),
        ((16, 2, 16), (32, 2, 31, 1), 1),
        ((16, 2, 17), (33, 2, 32, 1), 2),
    ],
)
def test_resources(triple, resources, words):
    config = LookaheadConfig(*triple)
    assert (config.resources, config.mask_words) == (resources, words)


def test_predicate_and_constructor_follow_the_same_rule():
    for w, n, g in itertools.product(range(-1, 5), repeat=3):
        legal = w >= 1 and n >= 1 and g >= 0 and (n > 1 or (w, g) == (1, 0))
        assert LookaheadConfig.is_legal(w, n, g) is legal
        if legal:
            assert LookaheadConfig(w, n, g).max_draft_len == max(n - 2, 0) + (w - 1 + g) * (n - 1)
        else:
            with pytest.raises(InvalidInputError):
                LookaheadConfig(w, n, g)


@pytest.mark.parametrize("value", [None, "3", 3.0, float("nan"), True, [3], np.array([3, 3]), object()])
@pytest.mark.parametrize("name", ["window", "ngram", "guesses"])
def test_a_value_that_is_not_an_integer_is_illegal(name, value):
    values = {"window": 3, "ngram": 3, "guesses": 3, name: value}
    assert not LookaheadConfig.is_legal(**values)
    with pytest.raises(InvalidInputError, match=f"{name} must be an integer"):
        LookaheadConfig(**values)


def test_ngram_of_one_is_refused_with_the_fix():
    with pytest.raises(InvalidInputError, match=r"window=2.*Raise ngram to 2"):
        LookaheadConfig(2, 1, 0)


def test_numpy_integers_do_not_overflow():
    assert LookaheadConfig(np.int8(15), np.int8(9), np.int8(15)).max_tokens_per_step == 240


def test_config_is_frozen_and_hashable():
    config = LookaheadConfig(2, 2, 1)
    assert config in {LookaheadConfig(2, 2, 1)}
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.window = 3


@pytest.mark.parametrize("name", ["window", "ngram", "guesses"])
def test_each_value_must_fit_even_when_the_step_would(name):
    maximum, small = LookaheadConfig(5, 5, 5), LookaheadConfig(1, 2, 0)
    maximum.check_fits(maximum)
    small.check_fits(maximum)
    with pytest.raises(InvalidInputError, match=f"{name}=6 is above 5. Lower"):
        dataclasses.replace(small, **{name: 6}).check_fits(maximum)
