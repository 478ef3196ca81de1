"""A trained drafter on the simulated NPU."""

import pytest

from ascend_llm import LLM
from tests.backends.ascend.checks import warnings
from tests.backends.ascend.test_one_replay import ATTENTION, PROMPTS, plain, record_each_step
from tests.drafts.heads import Eagle3, Mtp, SmallModel, write_target
from tests.drafts.watching import assert_like_oracle, make_drafts_cheap, watch_guesses
from tests.insides import watch_plans
from tests.npu_sim import planted
from tests.steady import write_steady
from tests.tiny import write_tiny

pytestmark = pytest.mark.simulator


def load(folder, method, **options):
    if method == "mtp":
        oracle = Mtp(write_target(folder, "qwen3_5_text", head_dim=128))
        config = oracle.save(folder)
    elif method == "eagle3":
        oracle = Eagle3(write_tiny(folder, "llama", head_dim=128, num_hidden_layers=3))
        config = oracle.save(folder / "head")
    else:
        oracle, config = SmallModel(write_steady(folder, head_dim=128)), {"model": folder}
    config |= {"num_speculative_tokens": 3}
    return LLM(folder, dtype="float16", speculative_config=config, max_num_seqs=4, **options), oracle


@pytest.mark.parametrize("method", ["mtp", "eagle3", "draft_model"])
def test_passes_replay_with_one_read_back_for_all(tmp_path, monkeypatch, caplog, method):
    make_drafts_cheap(monkeypatch)
    llm, oracle = load(tmp_path, method, self_check="off", enable_prefix_caching=False)
    llm.generate(PROMPTS[:2], plain(10))  # captures the graphs
    guesses, steps = watch_guesses(monkeypatch), record_each_step(monkeypatch, llm)
    llm.generate(PROMPTS[:2], plain(10))
    assert_like_oracle(guesses, oracle, tolerance=0.1)
    drafts = [(len(plan.passes.draws), seen) for plan, seen in steps if plan.passes and not plan.moves][1:]
    assert 3 in dict(drafts) and all("first guesses" in text for text in warnings(caplog))
    for passes, seen in drafts:
        assert [name for name in seen.aclnn if ATTENTION not in name] == []
        assert (seen.replays, seen.read_backs) == (passes, 1) and not seen.cpu_fallbacks
        assert seen.syncs == passes + 1  # the copies in, which all come before the first replay


def test_if_capture_fails_the_drafter_runs_eagerly(tmp_path, monkeypatch, caplog):
    make_drafts_cheap(monkeypatch)
    llm, oracle = load(tmp_path, "draft_model", self_check="off")
    guesses = watch_guesses(monkeypatch)
    with planted("capture_fails"):
        llm.generate(PROMPTS[0], plain(8))
    assert "The drafter runs eagerly" in caplog.text
    assert_like_oracle(guesses, oracle, tolerance=0.1)


@pytest.mark.parametrize(("family", "has_trees"), [("qwen3_5_text", True), ("deepseek_v3", False)])
def test_guesses_branch_only_where_the_vendors_attention_takes_a_tree(
    tmp_path, monkeypatch, family, has_trees
):
    make_drafts_cheap(monkeypatch)
    Mtp(write_target(tmp_path, family, **{"head_dim": 128} if has_trees else {})).save(tmp_path)
    llm = LLM(tmp_path, dtype="float16", self_check="off", max_num_seqs=4)
    plans = watch_plans(monkeypatch, llm)
    assert llm.generate(PROMPTS[0], plain(8))[0].metrics.drafts["mtp"].verified[0]
    assert any(segment.mask is not None for plan in plans for segment in plan.segments) == has_trees
