"""Checks calls against the schemas of the oldest and the newest torch-npu, read from their wheels."""

from __future__ import annotations

import re
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from typing import Any

import torch
from npu_sim import build
from npu_sim.calls import Call, TensorInfo


@cache
def _schemas(release: str = build.OLDEST_RELEASE) -> dict[str, set[str]]:
    """Read from the library, because the wheel's YAML files name some arguments differently."""
    library = (build.wheel(release) / "torch_npu/lib/libtorch_npu.so").read_bytes()
    schemas: dict[str, set[str]] = {}
    for schema, name in re.findall(rb"\0(?:npu::)?((_?npu_\w+)(?:\.\w+)?\([ -~]*\) -> [ -~]+)", library):
        schemas.setdefault(name.decode(), set()).add(schema.decode())
    return schemas


def _stand_in(value: Any) -> Any:
    if isinstance(value, TensorInfo):
        return torch.empty(value.shape, dtype=value.dtype, device="meta")
    return [_stand_in(item) for item in value] if isinstance(value, list) else value


def _changed_default(call: Call, other: Any, release: str) -> str | None:
    """A call can fit both releases and still mean something else in each."""
    current = getattr(getattr(torch.ops.npu, other.name), other.overload_name or "default")._schema
    defaults = {argument.name: argument.default_value for argument in current.arguments}
    for argument in other.arguments[len(call.args) :]:
        name, default = argument.name, argument.default_value
        same = default == defaults.get(name) or (name, default) == ("layout", "BSH")  # BSH meant BSND
        if name not in call.kwargs and not same:
            return f"{call.name} defaults to {name}={default} in torch-npu {release}: pass it"
    return None


def _problem(call: Call, release: str) -> str | None:
    name, _, overload = call.name.partition(".")
    schemas = [torch._C.parse_schema(text) for text in sorted(_schemas(release).get(name, ()))]
    schemas = [schema for schema in schemas if not overload or schema.overload_name == overload]
    prefix = f"torch-npu {release}"
    if not schemas:
        return f"{prefix} has no {call.name}"
    args, kwargs = _stand_in(list(call.args)), {key: _stand_in(v) for key, v in call.kwargs.items()}
    for schema in schemas:
        with suppress(RuntimeError):  # some mismatches raise, and others return False
            if torch._C._check_schema_allow_fake_script_object(schema, *args, **kwargs):
                return _changed_default(call, schema, release)
    if unknown := set(kwargs) - {argument.name for schema in schemas for argument in schema.arguments}:
        return f"{prefix}'s {call.name} has no argument {', '.join(sorted(unknown))}"
    return (
        f"{call.name} with {len(args)} positional arguments and {sorted(kwargs)} fits no schema of {prefix}"
    )


def schema_problems(calls: Iterable[Call], release: str) -> list[str]:
    """One sentence for each distinct way in which the calls do not fit; empty if they all do."""
    return sorted({problem for call in calls if (problem := _problem(call, release))})


def oldest_schema_problems(calls: Iterable[Call]) -> list[str]:
    return schema_problems(calls, build.OLDEST_RELEASE)


def newest_schema_problems(calls: Iterable[Call]) -> list[str]:
    return schema_problems(calls, build.NEWEST_RELEASE)


def translate(call: Call, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Raises as the oldest release would, or returns the keywords that mean the same in the current one."""
    if problem := _problem(call, build.OLDEST_RELEASE):
        raise RuntimeError(problem)
    if call.name == "npu_scatter_pa_kv_cache":  # that release tells the cache's layout from its shape
        given = dict(zip(("key", "value", "key_cache"), call.args, strict=False)) | call.kwargs
        if given["key_cache"].shape[2:] == given["key"].shape[1:]:
            return {**kwargs, "cache_mode": "Norm"}
    return kwargs
