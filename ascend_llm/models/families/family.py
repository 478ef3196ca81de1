"""What a family consists of."""

from collections.abc import Callable, Container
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
    # For a family that is also published inside a vision-language model, of which we run the text model.
    wrapped_names: TensorNames | None = None

    def text_fields(self, config: Fields) -> Fields:
        """The text model's settings. As in transformers, a wrapper decides whether the head is tied."""
        if self.wrapped_names is None:
            return config
        outer = {key: config.values[key] for key in ("model_type", "tie_word_embeddings") if config.has(key)}
        return Fields(config.values | config.section("text_config").values | outer, config.origin)

    def names_in(self, stored: Container[str]) -> TensorNames:
        """The tensors decide, because a text model that is saved alone may keep its wrapper's names."""
        wrapped = self.wrapped_names
        return wrapped if wrapped and f"{wrapped.final_norm}.weight" in stored else self.names
