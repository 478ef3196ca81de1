"""Gives operators on `npu` tensors their values.

Each of the wheel's kernels is wrapped in PyTorch's dispatcher, so threads, inference mode and composite
operators behave as on a device, and CPU tensors pay nothing. The wheel's C++ adapter checks the call,
allocates the outputs and reaches aclnn; a CPU kernel then fills the outputs in, now or at graph replay.
"""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import torch
import torch_npu
from npu_sim import faults, graphs, host, kernels, recording, runtime, timelines
from torch import Tensor

# Operators that only allocate, describe or re-point tensors. Views are recognised by their schemas.
_NO_VALUES = frozenset(
    """
    empty empty_like empty_strided new_empty_strided resize_ resize_as_ set_ as_strided_ is_pinned is_set_to
    _pin_memory _lazy_clone record_stream _fused_sdp_choice
    empty_with_format unsafe_empty_with_format get_npu_format get_storage_size
    super_kernel_scope_begin super_kernel_scope_end
    """.split()  # noqa: SIM905
)
_COPIES = frozenset(("copy_", "_to_copy", "clone", "_copy_from_and_resize"))
# The adapters of these size their outputs by reading device values, which they never get here.
_SIZED_BY_DATA = frozenset(
    """
    nonzero nonzero.out masked_select masked_select.out bincount _unique _unique2 unique_dim
    unique_consecutive repeat_interleave.Tensor where
    """.split()  # noqa: SIM905
)
# Cheaper than the operator's own CPU kernel. A copy is made anyway when the result is delivered.
_HOST_FORMS: dict[str, Callable[..., Tensor]] = {
    **dict.fromkeys(_COPIES - {"copy_"}, lambda source, *args, **kwargs: source),
    **dict.fromkeys(("matmul", "mm", "bmm"), host.matmul),
    "addmm": host.addmm,
}
_COMPOSITE_KEYS = (
    "CompositeImplicitAutograd",
    "CompositeExplicitAutograd",
    "CompositeExplicitAutogradNonFunctional",
)


class _Thread(threading.local):
    in_adapter = False


_thread = _Thread()
_device_operators: list[_Operator] = []
_value_libraries: list[torch.library.Library] = []
_fallback_library = torch.library.Library("aten", "IMPL")


class _Operator:
    """One overload under one dispatch key."""

    def __init__(self, qualified_name: str, key: str) -> None:
        self.key = key
        self.namespace, self.full_name = qualified_name.split("::")
        self.name, _, overload = self.full_name.partition(".")
        self.op = getattr(getattr(getattr(torch.ops, self.namespace), self.name), overload or "default")
        self.adapter = torch.library.get_kernel(self.op, key)

    @cached_property
    def tensor_positions(self) -> list[int]:
        arguments = self.op._schema.arguments
        return [at for at, a in enumerate(arguments) if str(a.type) == "Tensor" and not a.kwarg_only]

    @cached_property
    def is_mutable(self) -> bool:
        return bool(self.op._schema.is_mutable)

    @cached_property
    def is_random(self) -> bool:
        return any(argument.name == "generator" for argument in self.op._schema.arguments)

    def boxed(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """Python kernels receive the 2 of `x + 2` as a number, but must hand a tensor back to C++."""
        for at in self.tensor_positions:
            if isinstance(args[at], (int, float, complex)):
                other = next((a for a in args if isinstance(a, Tensor) and a.dtype != torch.bool), args[at])
                number = torch.tensor(args[at], device=host.CPU).to(torch.result_type(other, args[at]))
                args = (*args[:at], number, *args[at + 1 :])
        return args

    def call_adapter(self, keys: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        _thread.in_adapter = True
        runtime.mute(1)
        try:
            return self.adapter.call_boxed(keys, *self.boxed(args), **kwargs)
        finally:
            runtime.mute(0)
            _thread.in_adapter = False

    def fall_back(self, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        recording.note_cpu_fallback(f"{self.namespace}::{self.full_name}")
        return self.adapter.call_boxed(keys, *self.boxed(args), **kwargs)

    def with_values(self, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        if _thread.in_adapter:  # the outer operator's CPU kernel supplies all the values
            return self.adapter.call_boxed(keys, *self.boxed(args), **kwargs)
        try:
            if faults.active:
                faults.strike(self.name)
            with timelines.in_simulator():
                run = self.run_vendor_operator if self.namespace == "npu" else self.run_aten_operator
                return run(keys, args, kwargs)
        except BaseException:
            graphs.abandon_update()
            raise

    def run_vendor_operator(self, keys: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # Checked first, because some adapters crash on calls that the documents forbid.
        given = {name: host.argument(v) for name, v in kwargs.items() if name not in ("out", "workspace")}
        host_args = host.argument(args)
        if "grouped_matmul" in self.name:
            for weight, view in zip(host.tensors_in(args[1]), host.tensors_in(host_args[1]), strict=True):
                view.is_nz = torch_npu.get_npu_format(weight) == kernels.layouts.NZ
        if self.name == "npu_format_cast" and "cast_keeps_nd" in faults.active:
            return args[0]
        compute = kernels.prepare(self.op._schema, host_args, given)
        result = self.call_adapter(keys, args, kwargs)
        if self.is_mutable and "out" not in kwargs and self.name != "npu_recurrent_gated_delta_rule":
            if f"wrong:{self.name}" in faults.active:
                compute = _with_wrong_source(compute, self.op._schema, host_args)
            graphs.submit(compute)
        else:
            self.deliver(compute, kwargs.get("out", result))
        return result

    def run_aten_operator(self, keys: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if runtime.IS_310P and self.name not in _COPIES:
            kernels.refuse_bfloat16(self.name, host.tensors_in(args))
        if self.is_sized_by_data(args, kwargs):
            return self.run_sized_by_data(args, kwargs)
        capturing = graphs.is_recording()
        if capturing and self.name == "argmax" and "sampler_not_captured" in faults.active:
            raise RuntimeError("simulated NPU: argmax cannot be captured (planted)")
        if capturing and self.name in _COPIES:
            graphs.check_copy(self.name, args, kwargs)
        result = self.call_adapter(keys, args, kwargs)

        host_args = host.argument(args)
        host_kwargs = {name: host.argument(value) for name, value in kwargs.items()}
        if capturing and self.name not in _COPIES:  # a host scalar is baked into the graph
            frozen = [isinstance(a, Tensor) and a.is_cpu for a in args]
            host_args = [a.clone() if freeze else a for a, freeze in zip(host_args, frozen, strict=True)]
        if capturing and self.name == "argmax" and "sampler_replays_wrongly" in faults.active:
            host_args[0] = host_args[0][..., 1:]  # so every token is off by one
        if self.is_random:
            host_kwargs["generator"] = _host_generator(kwargs.get("generator"))

        compute = partial(_HOST_FORMS.get(self.full_name, self.op), *host_args, **host_kwargs)

        if self.is_mutable:
            graphs.submit(compute)
        elif isinstance(result, (Tensor, tuple, list)):
            self.deliver(compute, result)
        else:
            return compute()
        return result

    def is_sized_by_data(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        if self.name == "index":
            return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1])
        if self.name == "one_hot":
            return len(args) == 1 or bool(args[1] == -1)
        if self.full_name == "repeat_interleave.self_Tensor":
            return True
        return self.full_name in _SIZED_BY_DATA

    def run_sized_by_data(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if "out" in kwargs:
            raise NotImplementedError(f"The simulated NPU does not model {self.full_name}.")
        device = next(tensor.device for tensor in host.tensors_in(args) if not tensor.is_cpu)
        torch_npu.npu.current_stream(device).synchronize()
        runtime.state.read_backs += 1
        values = self.op(*host.argument(args), **kwargs)
        return values.to(device) if isinstance(values, Tensor) else type(values)(v.to(device) for v in values)

    def deliver(self, compute: Callable[[], Any], result: Any) -> None:
        outputs = [host.argument(tensor) for tensor in host.tensors_in(result)]
        wrong = f"wrong:{self.name}" in faults.active

        def fill() -> None:
            values = host.tensors_in(compute())
            for output, value in zip(outputs, values, strict=True):
                if self.full_name.endswith("_score.out") and not value.numel():
                    continue  # the unwanted log-sum-exp, for which vllm-ascend passes one element
                if output.shape != value.shape:
                    shapes = f"{tuple(output.shape)} from the wheel and {tuple(value.shape)} from the host"
                    raise RuntimeError(f"The simulated NPU got two shapes for {self.full_name}: {shapes}.")
                output.copy_(value)
            if wrong or (graphs.replays_wrongly() and outputs[0].is_floating_point()):
                _spoil(outputs[0])

        graphs.submit(fill)


def _spoil(tensor: Tensor) -> None:
    tensor.copy_(tensor * 0.5 + 0.25 if tensor.is_floating_point() else tensor // 2)


def _with_wrong_source(compute: Callable[[], Any], schema: Any, args: list[Any]) -> Callable[[], None]:
    """An in-place write goes wrong by storing other values, and only where it was asked to."""
    inputs = [value for spec, value in zip(schema.arguments, args, strict=False) if spec.alias_info is None]
    source = next(tensor for tensor in host.tensors_in(inputs) if tensor.is_floating_point())

    def write_wrongly() -> None:
        original = source.clone()
        _spoil(source)
        try:
            compute()
        finally:
            source.copy_(original)

    return write_wrongly


def _host_generator(generator: torch.Generator | None) -> torch.Generator:
    """Follows the device generator, whose offset the adapter has just advanced, so seeding works."""
    if generator is None:
        generator = torch_npu.npu.default_generators[torch_npu.npu.current_device()]
    return torch.Generator().manual_seed(hash((generator.initial_seed(), generator.get_offset())) % 2**63)


def _registered(key: str) -> set[str]:
    return set(torch._C._dispatch_get_registrations_for_dispatch_key(key))


def _operators(key: str, names: set[str]) -> Iterator[_Operator]:
    for name in sorted(names):
        namespace, _, full_name = name.partition("::")
        short_name = full_name.partition(".")[0]
        if namespace not in ("aten", "npu"):
            continue
        if short_name in _NO_VALUES or short_name.endswith(("_get_max_workspace", "_infer_output")):
            continue
        try:
            operator = _Operator(name, key)
        except AttributeError:  # the wheel registers kernels under aten names that have no schema
            continue
        if not operator.op.is_view:
            yield operator


def _wrap_kernels() -> None:
    libraries = {namespace: torch.library.Library(namespace, "IMPL") for namespace in ("aten", "npu")}
    _value_libraries.extend(libraries.values())
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for operator in _device_operators:
            libraries[operator.namespace].impl(
                operator.op, operator.with_values, operator.key, with_keyset=True
            )


def _falling_back() -> set[str]:
    names = _registered("CPU").difference(*map(_registered, ("PrivateUse1", *_COMPOSITE_KEYS)))
    return {name for name in names if name.startswith("aten::")}


def install() -> None:
    # Some of the wheel's autograd kernels launch directly, and never reach the backend key.
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        _device_operators.extend(_operators(key, _registered(key)))
    _wrap_kernels()
    for operator in _operators("PrivateUse1", _falling_back()):
        _fallback_library.impl(operator.op, operator.fall_back, "PrivateUse1", with_keyset=True)


@contextmanager
def values_off() -> Iterator[None]:
    """Only the wheel's own code runs, so host time is not inflated. Operators leave junk in their outputs."""
    was_on, graphs.computes = bool(_value_libraries), False
    while _value_libraries:
        _value_libraries.pop()._destroy()
    try:
        yield
    finally:
        if was_on:
            graphs.computes = True
            _wrap_kernels()
