"""A random model writes noise, so whatever form its answers have comes from the constraint."""

import dataclasses
import json
import random
import re
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pydantic
import pytest

from ascend_llm import LLM, InvalidInputError, LookaheadConfig, SamplingParams
from ascend_llm import StructuredOutputsParams as Structure
from ascend_llm.engine.constraints import compiler
from tests.engine.checks import assert_idle, assert_same_bits, greedy, one_by_one
from tests.engine.test_lookahead import FLAT_COSTS, LOOPING, accepted
from tests.insides import executor_of, loop_of, set_costs, watch_plans
from tests.tiny import END, random_prompt, reference_logits
from tests.vocabularies import WRITERS

TREES = LookaheadConfig(3, 4, 3)
SCHEMA = {
    "$defs": {"tag": {"type": "string", "pattern": "^[a-z]{1,3}$"}},
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 5},
        "年齢": {"type": "integer", "minimum": 3, "maximum": 120},
        "tags": {"type": "array", "items": {"$ref": "#/$defs/tag"}, "maxItems": 2},
        "kind": {"enum": ["cat", "caterpillar", None]},
    },
    "required": ["name", "年齢", "kind"],
    "additionalProperties": False,
}
CLOSING = {ord('"'): 4, ord("}"): 4, ord("]"): 4, ord(","): 2, END: 4}  # so that free JSON ends soon


def fits_schema(text):
    return jsonschema.Draft202012Validator(SCHEMA).is_valid(json.loads(text))


STRUCTURES = {
    "schema": (Structure(json=SCHEMA), fits_schema),
    "schema as text": (
        Structure(json="\ufeff" + json.dumps(SCHEMA), whitespace_pattern=r"\n{1,2}"),
        fits_schema,
    ),
    "object": (Structure(json_object=True), lambda text: isinstance(json.loads(text), dict)),
    "regex": (Structure(regex=r"^\d{2,4}/(ab|é)+$"), re.compile("[0-9]{2,4}/(ab|é)+").fullmatch),
    "choice": (
        Structure(choice=["a b", 'a "b"', "好", "<|end|>"]),
        ["a b", 'a "b"', "好", "<|end|>"].__contains__,
    ),
    "lark": (
        Structure(grammar='start: "(" start ")" | "x"'),
        lambda text: text == "(" * (len(text) // 2) + "x" + ")" * (len(text) // 2),
    ),
    "gbnf": (Structure(grammar='root ::= "a" [0-9] "z"?\r\n'), re.compile("a[0-9]z?").fullmatch),
}


def structured(name, **options):
    defaults = {"temperature": 1, "seed": 0, "logit_bias": CLOSING, "structured_outputs": STRUCTURES[name][0]}
    return greedy(210, **defaults | options)


def assert_fit(name, results):
    outputs = [output for result in results for output in result.outputs]
    assert all(output.finish_reason == "stop" and STRUCTURES[name][1](output.text) for output in outputs), (
        outputs
    )


@pytest.mark.parametrize("name", STRUCTURES)
def test_every_answer_has_the_form(plain, name):
    (result,) = plain.generate("Hi", structured(name, n=8))
    assert_fit(name, [result])
    assert len({output.text for output in result.outputs}) > 1


@pytest.mark.parametrize("kind", WRITERS)
def test_forced_text_is_spelled_right_by_every_kind_of_tokenizer(tiny_moe, tmp_path, kind):
    for name in ("config.json", "model.safetensors"):
        shutil.copy(tiny_moe[0] / name, tmp_path)
    WRITERS[kind](tmp_path)
    llm = LLM(tmp_path, backend="cpu", threads=1, lookahead=TREES)
    for name in ("schema", "choice"):
        assert_fit(name, llm.generate("Hi", structured(name, n=4)))


@pytest.mark.parametrize("lookahead", [TREES, "auto"])
def test_a_mixed_batch_has_the_same_bits_with_drafts_prefixes_and_preemption(cpu_llm, plain, lookahead):
    rng, llm = random.Random(0), cpu_llm(lookahead=lookahead, max_num_batched_tokens=96, max_model_len=256)
    pages = loop_of(llm).pages
    pages.count = 17
    pages.reset()
    if lookahead == "auto":
        set_costs(llm, FLAT_COSTS)
    extras = [
        {},
        LOOPING,
        {"min_tokens": 9},
        {"bad_words": ["aa", "b"]},
        {"temperature": 0, "max_tokens": 30},
    ]
    params = [
        dataclasses.replace(structured(name, seed=seed), **rng.choice(extras))
        for seed, name in enumerate([*STRUCTURES] * 2)
    ]
    params += [
        *[greedy(150, **LOOPING)] * 2,
        greedy(150, allowed_token_ids=[1, 2, 3], bad_words=["\x01\x02"], **LOOPING),
    ]
    rng.shuffle(params)
    prompts = [random_prompt(rng.choice([5, 39]), rng.randrange(9)) for _ in params]
    results = llm.generate(prompts, params)
    assert_same_bits(results, one_by_one(plain, prompts, params))
    assert accepted(results) and any(result.metrics.preemptions for result in results)
    assert_idle(llm)


def test_masks_reach_every_backend_and_leave_the_logits_raw(target, steady_moe, monkeypatch):
    llm = target.llm(steady_moe[0], lookahead=TREES)
    plans, params = watch_plans(monkeypatch, llm), [structured("schema"), greedy(20)]
    results = llm.generate(["Hi", "Ho"], params)
    assert_fit("schema", results[:1])
    for result in results:
        target.assert_logits_close(result.outputs[0].logits, reference_logits(steady_moe[1], result))
    assert max(len(plan.sampling.masks.rows) for plan in plans if plan.sampling.masks) > 1
    if executor_of(llm).traits.uses_graphs:
        assert any(bucket.sampler.mask_words for bucket in executor_of(llm).runners["engine"]._graphs)


def test_forced_tokens_are_drafted_and_all_accepted(cpu_llm):
    llm = cpu_llm(lookahead="auto")
    set_costs(llm, FLAT_COSTS)
    (result,) = llm.generate("Hi", greedy(99, structured_outputs=Structure(regex="The quick brown fox[.!]")))
    assert len(result.outputs[0].token_ids) == 21 and result.metrics.steps == 2


def test_a_hybrid_model_takes_forced_drafts(tiny_hybrid):
    llm, params = LLM(tiny_hybrid[0], backend="cpu", threads=1, lookahead=TREES), structured("schema")
    results = llm.generate(["Hi"], params)
    assert accepted(results)
    assert_same_bits(results, one_by_one(llm, ["Hi"], params))


def test_a_pydantic_class_is_a_schema(plain):
    class Pet(pydantic.BaseModel):
        legs: int = pydantic.Field(ge=0, le=8)

    params = SamplingParams(structured_outputs=Structure(json=Pet), logit_bias={ord("}"): 50}, max_tokens=50)
    assert Pet.model_validate_json(plain.generate("Hi", params)[0].outputs[0].text).legs <= 8


def nested(depth):
    return json.loads('{"type": "array", "items": ' * depth + "{}" + "}" * depth)


def chained(length):
    links = {f"d{i}": {"type": "array", "items": {"$ref": f"#/$defs/d{i + 1}"}} for i in range(length)}
    return {"$defs": links | {f"d{length}": {}}, "$ref": "#/$defs/d0"}


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json": {"properties": {"a": {"not": {"type": "null"}}}}}, '"not"'),
        ({"json": {"type": "array", "contains": {}, "x-guidance": {"lenient": True}}}, "contains"),
        ({"json": {"oneOf": [{"type": "integer"}, {"minimum": 1}]}}, "oneOf .* Use anyOf"),
        ({"json": {"type": "string", "format": "isbn"}}, "format"),
        ({"json": {"$ref": "other.json"}}, "other.json"),
        ({"json": {"type": "integer", "minimum": 2, "maximum": 1}}, "minimum"),
        ({"json": {"const": float("nan")}}, "valid JSON"),
        ({"json": {"enum": [str(number) for number in range(100_000)]}}, "characters long"),
        ({"json": nested(150)}, "nested over 100"),
        ({"json": chained(3000)}, "nested too deeply"),
        ({"regex": "a?" * 100_000 + "b"}, "takes over 2 s"),
        ({"json": "{"}, "not valid JSON"),
        ({"json": [1]}, "must be an object"),
        ({"regex": "(a"}, "cannot be enforced"),
        ({"regex": "(" * 5000 + ")" * 5000}, "cannot be enforced"),
        ({"regex": "\ud800"}, "Unicode"),
        ({"grammar": "start: missing"}, "missing"),
        ({"grammar": "start: " + "(" * 20_000 + '"a"' + ")" * 20_000}, "cannot be enforced"),
        ({"grammar": "root ::= " + "(" * 20_000 + '"a"' + ")" * 20_000}, "neither Lark nor GBNF"),
        (
            {
                "grammar": "start: A0\n"
                + "".join(f'A{i}: "a" A{i + 1}\n' for i in range(12_000))
                + 'A12000: "a"'
            },
            "grammar",
        ),
        (
            {
                "grammar": "start: r0\n"
                + "".join(f'r{i}: "a" r{i + 1}\n' for i in range(12_000))
                + "r12000: x"
            },
            "grammar",
        ),
        ({"grammar": 'start: word\nword[stop="."]: /.*/'}, "stop="),
        ({"choice": []}, "one or more"),
        ({}, "exactly one"),
        ({"regex": "a", "disable_any_whitespace": True}, "Use whitespace_pattern"),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_what_cannot_be_enforced_is_refused_with_its_cause(plain, given, words):
    with pytest.raises(InvalidInputError, match=words) as refusal:
        plain.generate("Hi", SamplingParams(structured_outputs=Structure(**given)))
    assert len(str(refusal.value)) < 600


def test_other_requests_go_on_while_a_grammar_compiles(cpu_llm, monkeypatch):
    llm, begun, others_done, new_matcher = cpu_llm(), threading.Event(), threading.Event(), compiler.LLMatcher

    def slowly(vocabulary, grammar, **options):
        if "slow" in grammar:
            begun.set()
            assert others_done.wait(30)
        return new_matcher(vocabulary, grammar, **options)

    monkeypatch.setattr(compiler, "LLMatcher", slowly)
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(llm.generate, "Hi", greedy(structured_outputs=Structure(choice=["slow"])))
        assert begun.wait(30)
        assert_fit("regex", llm.generate("Hi", structured("regex")))
        others_done.set()
    assert slow.result()[0].outputs[0].text == "slow"


@pytest.mark.parametrize("lookahead", [None, TREES])
def test_a_request_that_is_left_no_token_fails_alone(cpu_llm, lookahead):
    llm, stuck = (
        cpu_llm(lookahead=lookahead),
        greedy(structured_outputs=Structure(regex="abc"), bad_words=["c"]),
    )
    failed, other = (result.outputs[0] for result in llm.generate(["Hi", "Ho"], [stuck, greedy()]))
    assert (failed.finish_reason, failed.text, len(failed.logprobs)) == ("error", "ab", 2)
    assert "No token is allowed" in failed.error and other.finish_reason == "length"
    assert_idle(llm)
