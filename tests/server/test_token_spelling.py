"""Logprobs name a token by its bytes, in each kind of vocabulary."""

import pytest
import tokenizers
from tokenizers import decoders, models, normalizers, processors

from ascend_llm.checkpoint.text.tokenizer import Tokenizer
from ascend_llm.server.logprobs import offsets_in_prompt
from tests.tiny import write_tokenizer
from tests.vocabularies import write_tiktoken

TEXT = "a é a"


def write_sentencepiece(folder):
    vocab = {name: index for index, name in enumerate(["<s>", "▁", "a", "▁a", "<0xC3>", "<0xA9>"])}
    tokenizer = tokenizers.Tokenizer(models.BPE(vocab, [("▁", "a")], byte_fallback=True))
    tokenizer.add_special_tokens(["<s>"])
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.save(str(folder / "tokenizer.json"))


@pytest.mark.parametrize(
    ("write", "added", "offsets"),
    [
        (write_tokenizer, "", [0, 1, 2, 2, 3, 4]),
        (write_tiktoken, "", [0, 1, 2, 2, 3, 4]),
        (write_sentencepiece, "<s> ", [0, 0, 1, 2, 2, 3]),
    ],
)
def test_tokens_have_their_bytes_and_their_places(tmp_path, write, added, offsets):
    write(tmp_path)
    tokenizer = Tokenizer(tmp_path)
    tokens = tokenizer.encode(TEXT)
    assert b"".join(map(tokenizer.token_bytes, tokens)) == (added + TEXT).encode()
    assert list(offsets_in_prompt(tokenizer, tokens, TEXT)) == offsets
    assert tokenizer.token_bytes(999) == b""  # an id that only pads the model's vocabulary
