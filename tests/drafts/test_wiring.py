"""A miswired head only slows decoding down, so its logits are held to an oracle."""

import shutil

import pytest
import torch

from ascend_llm import LLM
from ascend_llm.runtime.drafts import runner
from tests.drafts.heads import Eagle3, Mtp, write_target
from tests.drafts.watching import make_drafts_cheap, watch_guesses
from tests.engine.checks import greedy
from tests.tiny import random_prompt, write_tiny

PROMPT = random_prompt(30)
FLAT_IDS = "eagle_aux_hidden_state_layer_ids"


def assert_oracles_logits(monkeypatch, guesses, folder, config, oracle, backend="cpu"):
    seen, best_guesses = [], runner.best_guesses
    monkeypatch.setattr(
        runner,
        "best_guesses",
        lambda logits, draws: seen.append(logits[0].clone()) or best_guesses(logits, draws),
    )
    llm = LLM(folder, backend=backend, speculative_config=config | {"num_speculative_tokens": 3})
    llm.generate(PROMPT, greedy(7))
    assert {len(guess.path) for guess in guesses} == {0, 1, 2}
    for guess, logits in zip(guesses, seen, strict=True):
        expected = oracle.logits(guess.text, guess.path)
        assert (logits - expected).abs().max() < 1e-4
        assert guess.tokens[0] == oracle.target_ids()[expected.argmax()]


@pytest.mark.parametrize(
    "family",
    [
        "qwen3_5_text",
        "qwen3_5_moe_text",
        "qwen3_next",
        "glm4_moe",
        "deepseek_v3",
        "deepseek_v32",
        "glm_moe_dsa",
    ],
)
def test_mtp_gives_the_logits_of_transformers_at_depths_1_to_3(tmp_path, monkeypatch, guesses, family):
    head = Mtp(write_target(tmp_path, family))
    assert_oracles_logits(monkeypatch, guesses, tmp_path, head.save(tmp_path), head)


def test_a_rotated_export_turns_the_features_back(tmp_path, monkeypatch, guesses):
    head = Mtp(write_tiny(tmp_path, "glm4_moe"))
    order = torch.randperm(96, generator=torch.Generator().manual_seed(0))
    config = head.save(tmp_path, lambda tensors: tensors.update({"rot.weight": torch.eye(96)[order]}))
    head.own.hnorm.register_forward_pre_hook(lambda _, inputs: inputs[0][..., order])
    assert_oracles_logits(monkeypatch, guesses, tmp_path, config, head)


@pytest.mark.parametrize(
    ("options", "backend"),
    [
        ({}, "reference"),
        ({"norm_before_residual": True, "norm_before_fc": True}, "cpu"),
        ({"kind": "qwen3", "norm_output": True, "fc_norm": True, "layers": (0, 2)}, "cpu"),
    ],
)
def test_eagle3_gives_the_logits_of_speculators_at_depths_1_to_3(
    tmp_path, monkeypatch, guesses, options, backend
):
    head = Eagle3(write_tiny(tmp_path, "granitemoe", num_hidden_layers=3), **options)
    assert_oracles_logits(monkeypatch, guesses, tmp_path, head.save(tmp_path / "head"), head, backend)


@pytest.mark.parametrize(
    ("stated", "layers"), [(None, (2, 4, 5)), ([1, 3, 4], (2, 4, 5)), ([0, 3, 4], (0, 3, 4))]
)
def test_a_flat_eagle3_head_reads_the_right_layers(tmp_path, monkeypatch, guesses, stated, layers):
    head = Eagle3(write_tiny(tmp_path, "llama", num_hidden_layers=8), layers).share_embedding()
    config = head.save_flat(tmp_path / "head", eagle_config={FLAT_IDS: stated})
    assert_oracles_logits(monkeypatch, guesses, tmp_path, config, head)


# ---- heads that have learnt a toy language, in which the last two tokens decide the next

SYMBOLS = 11


def toy_texts(count, length):
    texts = torch.randint(SYMBOLS, (count, length))
    for place in range(2, length):
        texts[:, place] = (texts[:, place - 1] + 3 * texts[:, place - 2] + 1) % SYMBOLS
    return 2 * texts  # the tokens that the EAGLE-3 head has


def train(module, logits_of, steps, to_column=1):
    optimiser = torch.optim.Adam(module.parameters(), 4e-3)
    for _ in range(steps):
        texts = toy_texts(24, 12)
        logits = logits_of(texts[:, :-1])[:, -10:]
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(logits.mT, texts[:, 2:] // to_column).backward()
        optimiser.step()


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("toy")
    target = write_tiny(
        folder, "glm4_moe", n_routed_experts=4, num_experts_per_tok=2, first_k_dense_replace=2
    )
    train(target, lambda texts: target(texts).logits, 200)
    target.requires_grad_(False).save_pretrained(folder)
    mtp, eagle = Mtp(target), Eagle3(target).share_embedding()
    eagle.model.embed_tokens.requires_grad_(False)
    train(mtp.own, mtp.first_logits, 150)
    train(eagle.own, eagle.first_logits, 150, to_column=2)
    return folder, mtp, eagle


def swap_halves(tensors):
    tensors["model.layers.3.eh_proj.weight"] = tensors["model.layers.3.eh_proj.weight"].roll(96, 1)


@pytest.mark.parametrize("fault", ["mtp", "mtp: state first", "eagle3", "eagle3: layers", "eagle3: offsets"])
def test_a_trained_heads_drafts_are_accepted_unless_it_is_miswired(
    trained, tmp_path, monkeypatch, caplog, fault
):
    folder, mtp, eagle = trained
    folder, method, is_sound = (
        shutil.copytree(folder, tmp_path / "target"),
        fault.split(":")[0],
        ":" not in fault,
    )
    if method == "mtp":
        config = mtp.save(folder) if is_sound else mtp.save(folder, swap_halves)
    else:
        ids = {FLAT_IDS: [0, 0, 3] if "layers" in fault else eagle.layers}
        config = eagle.save_flat(tmp_path / "head", lambda own: own["d2t"].add_("offsets" in fault), **ids)
    make_drafts_cheap(monkeypatch, stubborn=False)
    guesses, llm = watch_guesses(monkeypatch), LLM(folder, backend="cpu", speculative_config=config)
    torch.manual_seed(1)
    results = llm.generate([{"prompt_token_ids": text} for text in toy_texts(16, 2).tolist()], greedy(8))

    first = [guess for guess in guesses if not guess.path]
    right = sum(g.tokens[0] == 2 * ((g.text[-1] // 2 + 3 * (g.text[-2] // 2) + 1) % SYMBOLS) for g in first)
    accepted = sum(
        each.metrics.drafts[method].accepted[0] for each in results if method in each.metrics.drafts
    )
    if is_sound:
        assert right > 0.9 * len(first) and accepted >= 24 and "first guesses" not in caplog.text
    else:
        assert right < 0.5 * len(first)
    if "offsets" in fault:
        assert not accepted and caplog.text.count("first guesses were right") == 1
