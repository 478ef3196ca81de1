"""What the model's makers say about ending and sampling a text."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ascend_llm.checkpoint.fields import Fields


@dataclass(frozen=True)
class GenerationDefaults:
    end_token_ids: frozenset[int]
    sampling: dict[str, Any]  # arguments for SamplingParams
    fields: Fields  # the whole of generation_config.json

    @classmethod
    def read(cls, folder: Path, config: Fields) -> "GenerationDefaults":
        fields = Fields.read(folder / "generation_config.json", optional=True)
        sampling = _sampling(fields) if fields.values.get("do_sample") else {"temperature": 0.0}
        sampling["repetition_penalty"] = fields.number("repetition_penalty", default=1.0)
        sampling["max_tokens"] = fields.integer("max_new_tokens", default=1024)
        end_tokens = frozenset(config.integers("eos_token_id") + fields.integers("eos_token_id"))
        return cls(end_tokens, sampling, fields)


def _sampling(fields: Fields) -> dict[str, Any]:
    """To transformers, a top_p of 0 keeps one token and one above 1 keeps all."""
    if fields.values["do_sample"] != 1:
        raise fields.error(f"do_sample must be true or false, got {fields.values['do_sample']!r:.40}.")
    top_p = min(fields.number("top_p", default=1.0, allow_zero=True), 1.0)
    return {
        "temperature": fields.number("temperature", default=1.0, allow_zero=True),
        "top_k": fields.integer("top_k", default=0, low=-1) if top_p else 1,
        "top_p": top_p or 1.0,
        "min_p": fields.number("min_p", default=0.0, allow_zero=True),
    }
