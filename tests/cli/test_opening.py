import gc
import sys

import numpy as np
import pytest
from safetensors.torch import load_file

from ascend_llm import LLM, CheckpointError
from ascend_llm.backends import early_memory
from ascend_llm.cli import opening
from tests.engine.checks import assert_same_bits, greedy
from tests.insides import executor_of
from tests.tiny import write_tiny


@pytest.fixture
def prepared(monkeypatch):
    """The memories that were prepared, by a command that believes that torch is yet to be imported."""
    made = []

    class Noted(early_memory.EarlyMemory):
        def __init__(self, *sizes):
            super().__init__(*sizes)
            self.thread.join()
            made.append(self)

    monkeypatch.setattr(early_memory, "EarlyMemory", Noted)
    monkeypatch.setattr(opening, "sys", type("Fresh", (), {"modules": {}, "platform": sys.platform}))
    yield made
    gc.unfreeze()


def test_weights_lie_in_the_early_memory_and_give_the_same_bits(tmp_path, prepared):
    write_tiny(tmp_path, "llama", vocab_size=8000)  # larger than a huge page, to which weights are aligned
    llm = opening.open_llm(str(tmp_path), {"backend": "cpu", "lookahead": None})
    (memory,) = prepared
    assert len(memory.region) == (tmp_path / "model.safetensors").stat().st_size
    (embedding,) = executor_of(llm).decoder.ends.weights["embedding"].arrays
    assert np.shares_memory(embedding, np.frombuffer(memory.region, np.uint8))
    assert_same_bits(llm.generate("Hi", greedy()), LLM(tmp_path, lookahead=None).generate("Hi", greedy()))


@pytest.mark.parametrize("tied", [True, False])
def test_all_but_the_head_is_made_ready_and_garbage_is_collected_afterwards(tmp_path, prepared, tied):
    write_tiny(tmp_path, "llama", tie_word_embeddings=tied)
    opening.open_llm(str(tmp_path), {"backend": "cpu", "lookahead": None})
    (memory,) = prepared
    head = 0 if tied else load_file(tmp_path / "model.safetensors")["lm_head.weight"].nbytes
    assert memory.ready == len(memory.region) - head
    assert gc.isenabled()


def test_memory_that_is_taken_before_it_is_ready_keeps_what_is_written(monkeypatch):
    monkeypatch.setattr(early_memory, "STEP_BYTES", 1)  # so that the thread is far from done
    memory = early_memory.EarlyMemory(1 << 20, 1 << 20)
    taken = np.frombuffer(memory.take(), np.uint8)
    taken[:] = 7
    memory.thread.join()
    assert (taken == 7).all()


def test_a_cut_off_file_gets_the_loaders_error(tmp_path, prepared):
    write_tiny(tmp_path, "llama")
    weights = tmp_path / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(CheckpointError, match=r"model\.safetensors"):
        opening.open_llm(str(tmp_path), {})


def test_none_is_prepared_for_another_backend_and_none_is_left_after_an_error(tmp_path, prepared):
    write_tiny(tmp_path, "llama")
    opening.open_llm(str(tmp_path), {"backend": "reference", "lookahead": None})
    assert not prepared
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(CheckpointError):
        opening.open_llm(str(tmp_path), {})
    assert prepared and not early_memory.waiting
