"""What scripts that were written for vLLM use."""

import json
import shutil

import pytest
import torch
import transformers

from ascend_llm import LLM, InvalidInputError, LookaheadConfig, SamplingParams
from tests.engine.checks import greedy
from tests.engine.test_lookahead import accepted
from tests.tiny import END, edit_json, random_prompt, reference_logits, wrap_in_vision_model, write_tiny

HELLO = [{"role": "user", "content": "Héllo"}]


def answer(llm, **options):
    return llm.generate("Hi", greedy(**options))[0].outputs[0]


def test_biases_and_limits_agree_with_transformers_processors(cpu_llm, tiny_moe):
    biases, allowed, words = (
        {97: 3.0, 98: 2.5, END: 9.0, 99: -100.0},
        [32, 97, 98, 99, 100, END],
        ["aa", "bab"],
    )
    options = {"logit_bias": biases, "allowed_token_ids": allowed, "bad_words": words, "min_tokens": 25}
    (result,) = cpu_llm(lookahead=LookaheadConfig(3, 4, 3)).generate(
        "Hi", greedy(40, ignore_eos=False, **options)
    )
    expected = tiny_moe[1].generate(
        torch.tensor([result.prompt_token_ids]),
        max_new_tokens=40,
        min_new_tokens=25,
        sequence_bias=[[[token], bias] for token, bias in biases.items()],
        bad_words_ids=[list(word.encode()) for word in words],
        prefix_allowed_tokens_fn=lambda *_: allowed,
    )
    assert result.outputs[0].token_ids == expected[0, 2:].tolist()
    assert len(result.outputs[0].token_ids) == 26 and accepted([result])


def test_a_bias_and_a_penalty_on_one_token_add_up(plain):
    output = answer(plain, max_tokens=30, logit_bias={"97": 100, "98": 90}, frequency_penalty=2)
    for place, (token, logits) in enumerate(zip(output.token_ids, output.logits, strict=True)):
        a, b = (
            logits[each] + bias - 2 * output.token_ids[:place].count(each)
            for each, bias in ((97, 100), (98, 90))
        )
        assert token == (97 if a > b else 98)
    assert set(output.token_ids) == {97, 98}


def test_stops_wait_for_min_tokens_and_may_stay_in_the_text(plain):
    only_a = {"allowed_token_ids": [97]}
    assert answer(plain, stop="aa", **only_a).text == ""
    assert answer(plain, stop="aa", include_stop_str_in_output=True, **only_a).text == "aa"
    assert answer(plain, stop="aa", min_tokens=3, **only_a).text == "aaa"
    assert answer(plain, stop_token_ids=[97], include_stop_str_in_output=True, **only_a).text == "a"
    deltas = plain.stream("Hi", greedy(stop="aaa", include_stop_str_in_output=True, **only_a))
    assert "".join(delta.text for delta in deltas) == "aaa"


def test_a_script_runs_with_one_import_changed(tiny_moe, caplog):
    llm = LLM(
        model=str(tiny_moe[0]),
        trust_remote_code=True,
        disable_log_stats=False,
        quantization=None,
        backend="cpu",
    )
    prompt = random_prompt(40)
    first, second = llm.generate([prompt, prompt], greedy(2, n=2))
    assert first.finished and int(second.request_id) == int(first.request_id) + 1
    assert sum("answers are identical" in message for message in caplog.messages) == 1
    stream = llm.stream(prompt, greedy())
    assert not llm.reset_prefix_cache() and list(stream)[-1].result.num_cached_tokens == 32
    assert llm.reset_prefix_cache() and llm.generate(prompt, greedy(1))[0].num_cached_tokens == 0


def test_the_tokenizer_agrees_with_transformers(plain, tiny_moe):
    ours, theirs = plain.get_tokenizer(), transformers.PreTrainedTokenizerFast.from_pretrained(tiny_moe[0])
    for call in (
        lambda t: t.apply_chat_template(HELLO, tokenize=False, add_generation_prompt=True),
        lambda t: t.apply_chat_template([HELLO, HELLO * 2], return_dict=False),
        lambda t: t.apply_chat_template(HELLO, return_tensors="pt", return_dict=True).input_ids.tolist(),
        lambda t: t("Hé<|end|>").input_ids,
        lambda t: dict(t(["abc", "d"], truncation=True, max_length=2)),
        lambda t: t.batch_decode([[97, END], [98]]),
        lambda t: t.batch_decode(torch.tensor([[97, END]]), skip_special_tokens=True),
        lambda t: (t.convert_tokens_to_ids("<|start|>"), t.convert_tokens_to_ids(["a", "<|end|>"])),
        lambda t: (t.eos_token_id, t.pad_token_id, t.eos_token, t.chat_template),
    ):
        assert call(ours) == call(theirs)
    theirs.pad_token = theirs.eos_token
    for key, rows in theirs(["abc", "d"], padding=True, return_tensors="pt").items():
        assert torch.equal(ours(["abc", "d"], padding=True, return_tensors="pt")[key], rows)


def test_the_tokenizer_may_come_from_another_folder(tiny_moe, tmp_path):
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(tiny_moe[0] / name, tmp_path)
    edit_json(tmp_path / "tokenizer_config.json", chat_template="other {{ messages[0].content }}")
    llm = LLM(tiny_moe[0], tokenizer=tmp_path, backend="cpu", lookahead=None)
    assert llm.chat_prompt(HELLO)["prompt"] == "other Héllo"


@pytest.mark.parametrize("ranks", [1, 2])
def test_overrides_reach_a_wrapped_text_model_on_every_rank_and_masks_do_too(tmp_path, ranks):
    model = write_tiny(tmp_path, "qwen3_5_text")
    wrap_in_vision_model(tmp_path)
    text = json.loads((tmp_path / "config.json").read_text())["text_config"]
    edit_json(tmp_path / "config.json", text_config=text | {"rms_norm_eps": 0.5, "head_dim": 2})
    overrides = {"rms_norm_eps": text["rms_norm_eps"], "text_config": {"head_dim": text["head_dim"]}}
    with LLM(
        tmp_path,
        hf_overrides=overrides,
        backend="cpu",
        tensor_parallel_size=ranks,
        lookahead=LookaheadConfig(2, 3, 2),
    ) as llm:
        (result,) = llm.generate("Hi", greedy(structured_outputs={"choice": ["yes", "yet"]}))
    assert (result.outputs[0].logits - reference_logits(model, result)).abs().max() < 1e-4
    assert result.outputs[0].text in ("yes", "yet") and accepted([result])


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda folder: LLM(folder, enable_lora=True), "LLM does not support enable_lora. Merge the adapter"),
        (lambda folder: LLM(folder, max_model_length=9), "Did you mean max_model_len"),
        (lambda folder: LLM(folder, quantization="ascend"), "has float weights"),
        (lambda folder: LLM(folder, quantization="gguf"), "quantization must be one of"),
        (lambda folder: LLM(folder, hf_overrides=print), "hf_overrides must be a dict"),
        (lambda folder: LLM(folder, hf_overrides={"hidden_size": 0}), "with hf_overrides"),
        (lambda folder: LLM(folder, lookahead=None).generate("a", lora_request=1), "Merge the adapter"),
        (lambda _: SamplingParams(guided_decoding=1), "Use structured_outputs"),
        (lambda _: SamplingParams(min_tokens=17), "min_tokens .* at most 16"),
    ],
)
def test_any_other_argument_is_told_what_to_do(tiny_moe, call, words):
    with pytest.raises(InvalidInputError, match=words):
        call(tiny_moe[0])


def test_an_unknown_argument_is_still_a_type_error():
    with pytest.raises(TypeError):
        SamplingParams(temprature=0)
