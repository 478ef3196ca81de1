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
        sampling: dict[str, Any] = {"temperature": 0.0}
        if fields.flag("do_sample"):
            sampling = {
                "temperature": fields.number("temperature", default=1.0, allow_zero=True),
                "top_k": fields.integer("top_k", default=0, low=-1),
                "top_p": fields.number("top_p", default=1.0),
                "min_p": fields.number("min_p", default=0.0, allow_zero=True),
            }
        sampling["repetition_penalty"] = fields.number("repetition_penalty", default=1.0)
        sampling["max_tokens"] = fields.integer("max_new_tokens", default=1024)
        end_tokens = frozenset(config.integers("eos_token_id") + fields.integers("eos_token_id"))
        return cls(end_tokens, sampling, fields)
