"""Quantisation that config.json declares for all linear layers, with some exceptions."""

import re
from collections.abc import Container, Hashable, Iterable

from ascend_llm.checkpoint.fields import Fields
from ascend_llm.checkpoint.formats.base import QuantConfig, WeightFormat

# Exporters leave these in float without saying so: routers, and gates with a few outputs.
USUALLY_FLOAT = re.compile(
    r".*\.(gate|router|router\.layer|shared_expert_gate|in_proj_ba|in_proj_[ab]|weights_proj)$"
)


def compiled(section: Fields, pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except (re.error, RecursionError, OverflowError) as error:
        raise section.error(
            f"quantization_config has the bad pattern {pattern!r:.80} ({error}). Fix it."
        ) from None


def choice(section: Fields, key: str, allowed: Iterable[object], method: str) -> object:
    """The first that is allowed is the default."""
    default, *others = allowed
    value = section.values.get(key)
    value = default if value is None else value.lower() if isinstance(value, str) else value
    if value not in (default, *others):
        known = " or ".join(map(str, (default, *others)))
        raise section.error(
            f"{method} with {key} {value!s:.40} is not supported. Use a checkpoint with {known}."
        )
    return value


def group_size(section: Fields) -> int:
    return max(0, section.integer("group_size", default=128, low=-1))


class OneFormat(QuantConfig):
    """The stored names say which modules have it. The config's list serves where there are no weights."""

    def __init__(
        self, section: Fields, weight_format: WeightFormat, marker: str, skipped: Iterable[str] = ()
    ) -> None:
        """marker: a tensor that only such a module has. skipped: patterns, beside the config's usual ones."""
        self._format, self._marker = weight_format, marker
        names = [*section.texts("modules_to_not_convert"), *section.texts("ignored_layers")]
        names += [] if section.flag("lm_head") else ["lm_head"]
        patterns = [*(rf"(.*\.)?{re.escape(name.strip('.'))}(\.|$)" for name in names), *skipped]
        self._skipped = compiled(
            section, "|".join(f"(?:{each})" for each in (USUALLY_FLOAT.pattern, *patterns))
        )

    def format_of(self, module: str) -> WeightFormat | None:
        return None if self._skipped.match(module) else self._format

    def stored_format(self, module: str, stored: Container[str]) -> WeightFormat | None:
        if f"{module}.{self._marker}" in stored:
            return self._format
        return None if f"{module}.weight" in stored else self.format_of(module)

    def layer_key(self, prefix: str) -> Hashable:
        """Rules that name a layer have a digit."""
        return prefix if re.search(r"\d", self._skipped.pattern) else None

    def adds_bias(self, name: str, stored: Container[str]) -> bool:
        """Some exporters give every projection one, of zeros."""
        return name in stored and name.removesuffix("bias") + self._marker in stored
