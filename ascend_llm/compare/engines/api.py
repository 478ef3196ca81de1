"""The public calls that judge a whole engine."""

import os
from collections.abc import Sequence
from typing import Any

import torch

from ascend_llm.api.llm import LLM
from ascend_llm.backends.select import DTYPES, parse_dtype
from ascend_llm.checkpoint.source import ModelSource
from ascend_llm.compare.engines.connection import Connection
from ascend_llm.compare.engines.examination import Examination
from ascend_llm.compare.engines.own import OwnEngine
from ascend_llm.compare.engines.server import Server
from ascend_llm.compare.report.report import Report
from ascend_llm.compare.report.results import Findings
from ascend_llm.compare.run.prompts import Prompt
from ascend_llm.models.stored import StoredModel

# What is turned off in turn, to see whether a fault of our engine goes away.
SUSPECTS: dict[str, dict[str, Any]] = {
    "lookahead": {"lookahead": None},
    "graph replay": {"enforce_eager": True},
}


def compare_server(
    model: str | os.PathLike[str],
    url: str,
    prompt: str | None = None,
    *,
    token_ids: Sequence[int] | None = None,
    length: int | None = None,
    dtype: str | torch.dtype = "auto",
    quantized: bool = False,
    served_model_name: str | None = None,
    timeout: float = 120,
    seed: int | None = None,
    revision: str | None = None,
) -> Report:
    """Judges a server with the OpenAI API by its logprobs, and says under which conditions they are wrong.

    Args:
        model: The checkpoint that the server should be running. It need not fit in memory.
        url: Such as "http://127.0.0.1:8000/v1". A key is taken from ASCEND_LLM_API_KEY.
        prompt: Text, or else `token_ids`, to send beside the made-up prompts.
        length: Of the longest made-up prompt: 640 tokens by default.
        dtype: The server's, which sets the limits. By default bfloat16, or float16 for such a checkpoint.
        quantized: The server runs a quantised copy of `model` without saying so. Its loss is then measured.
        served_model_name: Which of its models to ask, if it has several.
        timeout: Seconds for each request.
        seed: Of the made-up prompts. By default they are new each time.
    """
    connection, given_dtype = Connection(url, timeout), parse_dtype(dtype)
    stored = StoredModel(ModelSource.find(model, revision))
    examination = Examination(model, stored, Prompt.of(prompt, token_ids), length, seed)
    server = Server(
        connection, examination.builder, stored.config.vocab_size, served_model_name or examination.name
    )
    exchanges = examination.ask(server)
    rounded_to = given_dtype or (torch.float16 if stored.dtype() == torch.float16 else torch.bfloat16)
    allows_loss = quantized or (server.is_quantized and not stored.is_quantized)
    return Report(examination.judge(server, exchanges, rounded_to, allows_loss=allows_loss))


def compare_engine(
    model: str | os.PathLike[str],
    prompt: str | None = None,
    *,
    token_ids: Sequence[int] | None = None,
    length: int | None = None,
    seed: int = 0,
    **options: Any,
) -> Report:
    """Judges our own engine as `compare_server` judges a server: with batches, graphs, drafts and sampling.

    `options` are those of `LLM`.
    """
    source = ModelSource.find(model, options.get("revision"))
    stored = StoredModel(source, overrides=options.get("hf_overrides") or {})
    examination = Examination(model, stored, Prompt.of(prompt, token_ids), length, seed)

    def examine(options: dict[str, Any]) -> Findings:
        settings: dict[str, Any] = {"skip_tokenizer_init": True, **options}
        with LLM(model, **settings) as llm:
            engine = OwnEngine(llm, examination.name, options)
            exchanges = examination.ask(engine)
        return examination.judge(engine, exchanges, DTYPES[engine.dtype], allows_loss=False)

    findings = examine(options)
    if (fault := findings.first_fault) and fault.name != "prefill":
        for suspect, change in SUSPECTS.items():
            changed = options | change | ({"speculative_config": None} if suspect == "lookahead" else {})
            if not change.items() <= options.items() and examine(changed).passed:
                ((name, value),) = change.items()
                fault.cause = f"{fault.cause} It is right with {name}={value}, so the fault is in {suspect}."
                break
    return Report(findings)
