"""A completion's text, against the tokenizer libraries' own decoding."""

import random
import shutil

import pytest
import tokenizers

from ascend_llm import LLM, SamplingParams
from ascend_llm.checkpoint.text.tokenizer import Tokenizer
from ascend_llm.engine.detokenizer import OutputText
from tests.tiny import END, VOCAB_SIZE
from tests.vocabularies import PIECES, WRITERS, dictate

START = END + 1
BAD = "\ufffd"


@pytest.fixture(scope="module", params=WRITERS)
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def folder(kind, tiny_moe, tmp_path_factory):
    folder = shutil.copytree(tiny_moe[0], tmp_path_factory.mktemp("text") / "model")
    (folder / "tokenizer.json").unlink()
    WRITERS[kind](folder)
    return folder


@pytest.fixture(scope="module")
def llm(folder):
    with LLM(folder, backend="cpu", threads=1, lookahead=None) as llm:
        yield llm


def run(llm, monkeypatch, prompt, tokens, **options):
    """The output for dictated tokens. Its stream has the same text."""
    dictate(monkeypatch, tokens)
    prompt = prompt if isinstance(prompt, str) else {"prompt_token_ids": prompt}
    params = SamplingParams(**{"max_tokens": len(tokens), "ignore_eos": True} | options)
    output = llm.generate(prompt, params)[0].outputs[0]
    assert "".join(delta.text for delta in llm.stream(prompt, params)) == output.text
    return output


def random_tokens(rng, most, valid):
    """Whole characters, special tokens, pieces and ids without text; unless `valid`, stray bytes too."""
    characters = [list(character.encode()) for character in f"a\né你🙂{BAD}"]
    groups = [*characters, *([token] for token in range(END, START + len(PIECES) + 2)), [VOCAB_SIZE - 1]]
    strays = [] if valid else [[0xE4], [0xE4, 0xBD], [0xBD], [0xF0, 0x9F], [0xFF], [0xED, 0xA0], [0xC3]]
    return [token for group in rng.choices(groups + 2 * strays, k=rng.randint(1, most)) for token in group]


def library_decode(kind, folder):
    if kind != "tiktoken":
        return tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).decode
    names = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", *(f"<|extra_{i}|>" for i in range(205))]
    spelled = [*(bytes([byte]) for byte in range(256)), *(name.encode() for name in names)]
    return lambda tokens, skip: b"".join(spelled[t] for t in tokens if t < END or not skip).decode(
        errors="replace"
    )


def test_prompt_plus_text_is_the_decoded_ids(kind, folder):
    tokenizer, reference, rng = Tokenizer(folder), library_decode(kind, folder), random.Random(0)
    for _ in range(1500):
        valid, skip = rng.random() < 0.5, rng.random() < 0.7
        prompt, tokens = random_tokens(rng, 4, valid), random_tokens(rng, 8, valid)
        text, streamed = OutputText(tokenizer, prompt, (), skip), ""
        for token in tokens:
            text.add(token)
            streamed += text.release(final=False)
        text.finish()
        assert streamed + text.release(final=True) == text.text

        start, whole = (tokenizer.decode(ids, skip_special_tokens=skip) for ids in (prompt, prompt + tokens))
        if valid or kind in ("byte-level", "tiktoken"):  # with byte fallback, the library loses valid bytes
            assert whole == reference(prompt + tokens, skip)
        if whole.startswith(start):
            assert start + text.text == whole
        else:  # the output has completed the prompt's last character
            assert whole.removesuffix(text.text).rstrip(BAD) == start.rstrip(BAD)
        for index, token in enumerate(tokens):
            if token == ord("a"):
                assert text.text[text.offset(index)] == "a"


def test_sampled_text_is_the_decoded_ids_streamed_or_not(llm):
    decode, prompt = llm.get_tokenizer().decode, list("é a".encode())
    params = SamplingParams(n=8, seed=1, max_tokens=12, temperature=5)
    deltas = list(llm.stream({"prompt_token_ids": prompt}, params))
    for output in llm.generate({"prompt_token_ids": prompt}, params)[0].outputs:
        assert decode(prompt) + output.text == decode(prompt + output.token_ids)
        assert "".join(delta.text for delta in deltas if delta.index == output.index) == output.text


@pytest.mark.parametrize(
    ("prompt", "completion"),
    [("你", " means a"), ("# 🙂\n", "    a"), ("Name: " + BAD * 20, BAD * 12), ("a", f"x{BAD}")],
)
def test_text_after_byte_tokens_is_whole(llm, monkeypatch, prompt, completion):
    encode = llm.get_tokenizer().encode
    tokens = encode(prompt + completion)[len(encode(prompt)) :]
    assert run(llm, monkeypatch, prompt, tokens).text == completion


def test_a_character_that_is_cut_off_spoils_no_other(kind, llm, monkeypatch):
    tokens = list("你好🙂".encode()[:-2])
    expected = "你好" + (BAD if kind in ("byte-level", "tiktoken") else 2 * BAD)
    assert run(llm, monkeypatch, "a", tokens).text == llm.get_tokenizer().decode(tokens) == expected
    ended = run(llm, monkeypatch, "a", tokens, max_tokens=20, stop_token_ids=[END])
    assert (ended.text, ended.finish_reason) == (expected, "stop")


def test_the_output_completes_a_character_that_the_prompt_begins(llm, monkeypatch):
    assert run(llm, monkeypatch, [97, 0xE4, 0xBD], [0xA0, 97]).text == "你a"
    assert run(llm, monkeypatch, [97, 0xE4, 0xBD], [97]).text == "a"


@pytest.mark.parametrize("repeated", [[END], [0xFF], [0xE4], list(BAD.encode()), [VOCAB_SIZE - 1], [32]])
def test_a_long_run_of_tokens_is_not_decoded_again_and_again(folder, monkeypatch, repeated):
    tokenizer, decoded = Tokenizer(folder), []
    decode = tokenizer._vocabulary.decode
    monkeypatch.setattr(tokenizer._vocabulary, "decode", lambda t, skip: decoded.extend(t) or decode(t, skip))
    text = OutputText(tokenizer, [97], ["never"], True, answer_prefix="")
    for token in repeated * 2000:
        text.add(token)
    text.finish()
    assert len(decoded) < 50
    assert "a" + text.text == tokenizer.decode([97, *repeated * 2000])


@pytest.mark.parametrize(
    ("stop", "text", "count"),
    [
        ("{}", "a\n", 3),
        ("\n{}u", "a", 4),
        ("\nu", "a", 4),  # what the user sees is matched too
        ("\n{}x", "a\nub", 5),
        ("start", "a\nub", 5),  # only a part of its name
    ],
)
def test_a_stop_string_may_hold_a_special_token(llm, monkeypatch, stop, text, count):
    stop = stop.format(llm.get_tokenizer().decode([START], skip_special_tokens=False))
    output = run(llm, monkeypatch, "a", [97, 10, START, ord("u"), 98], stop=stop)
    assert (output.text, len(output.token_ids)) == (text, count)
    assert output.stop_reason == (stop if count < 5 else None)


def test_an_ignored_end_token_can_be_a_stop_string(llm, monkeypatch):
    name = llm.get_tokenizer().decode([END], skip_special_tokens=False)
    output = run(llm, monkeypatch, "a", [97, 0xFF, END, 98], stop=name)
    assert (output.text, output.token_ids, output.stop_reason) == ("a" + BAD, [97, 0xFF, END], name)


def test_a_stream_never_shows_part_of_a_stop_in_a_chat(tiny_moe):
    tokenizer, rng, stopped = Tokenizer(tiny_moe[0]), random.Random(0), 0
    pieces = ["a", "b", "\n", " ", "<", "天"]
    for _ in range(1500):
        thought, answer = ("".join(rng.choices(pieces, k=rng.randint(0, 6))) for _ in range(2))
        stops = ["".join(rng.choices(pieces, k=rng.randint(1, 2))) for _ in range(2)]
        prefix, before = rng.choice([("", ""), ("", "\n<think>"), ("<think>", ""), ("<think>so", "")])
        if prefix or before:
            before, answer = f"{before}{thought}</think>\n\n", "b" + answer
        ends = [(answer.find(stop) + len(stop), answer.find(stop)) for stop in stops if stop in answer]
        expected = before + (answer[: min(ends)[1]] if ends else answer)

        text, shown, stop = OutputText(tokenizer, [97], stops, True, prefix), "", None
        for token in (before + answer).encode():
            if stop := text.add(token):
                break
            shown += text.release(final=False)
            assert expected.startswith(shown)
        assert bool(stop or text.finish()) == bool(ends)
        assert shown + text.release(final=True) == text.text == expected
        stopped += bool(ends)
    assert 300 < stopped < 1200
