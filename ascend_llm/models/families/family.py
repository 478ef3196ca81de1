"""What a family consists of."""

from collections.abc import Callable
from dataclasses import dataclass, field

from ascend_llm.checkpoint.fields import Fields
from ascend_llm.models.config import ModelConfig
from ascend_llm.models.names import TensorNames


@dataclass(frozen=True)
class Family:
    """A family with blocks of its own returns a subclass of `ModelConfig` that overrides `blocks`."""

    read_config: Callable[[Fields], ModelConfig]
    names: TensorNames = field(default_factory=TensorNames)
    # For a family without chat templates. generation_config.json may name another format.
    chat_format: str | None = None
