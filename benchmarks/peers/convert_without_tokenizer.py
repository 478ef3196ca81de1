"""Runs llama.cpp's converter on a model that has no tokenizer or MTP: CONVERTER [ITS ARGUMENTS]"""

import runpy
import sys
from pathlib import Path
from typing import Any


def only_count_the_tokens(model: Any) -> None:
    model.gguf_writer.add_tokenizer_model("none")
    model.gguf_writer.add_vocab_size(model.hparams["vocab_size"])


if __name__ == "__main__":
    del sys.argv[0]
    source = Path(sys.argv[0]).parent
    sys.path[:1] = [str(source), str(source / "gguf-py")]
    from conversion import deepseek, qwen

    qwen.Qwen3_5TextModel.set_vocab = qwen.Qwen3_5MoeTextModel.set_vocab = only_count_the_tokens
    qwen.Qwen3_5TextModel.no_mtp = qwen.Qwen3_5MoeTextModel.no_mtp = True
    deepseek.DeepseekV2Model.set_vocab = only_count_the_tokens
    runpy.run_path(sys.argv[0], run_name="__main__")
