"""Describes the interface of the checkout that this file is in, as JSON values."""

import contextlib
import dataclasses
import importlib
import inspect
import io
import re
import runpy
import sys
from pathlib import Path
from unittest import mock

import typer

from ascend_llm.cli import app

ROOT = Path(__file__).parents[2]
PUBLIC_MODULES = ("ascend_llm", "ascend_llm.compare", "ascend_llm.ops", "ascend_llm.quantize")


def python_names():
    found = {}
    for module in map(importlib.import_module, PUBLIC_MODULES):
        for name in module.__all__:
            value = getattr(module, name)
            if inspect.isclass(value):
                found[f"{module.__name__}.{name}"] = _class(value)
            elif callable(value):
                found[f"{module.__name__}.{name}"] = _signature(value)
            else:
                found[f"{module.__name__}.{name}"] = "module"
    return found


def _signature(function):
    """A parameter that can be given by position must also keep its position."""
    parameters = {}
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        words = [parameter.kind.description]
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
            words.append(f"at {position}")
        if parameter.default is not parameter.empty:
            words.append(f"default {parameter.default!r}")
        parameters[parameter.name] = ", ".join(words)
    return parameters


def _class(cls):
    if issubclass(cls, Exception):
        return {base.__name__: "base" for base in cls.__mro__}
    members = {"__init__": _signature(cls)}
    if dataclasses.is_dataclass(cls):
        members |= {field.name: "attribute" for field in dataclasses.fields(cls)}
    for name, member in inspect.getmembers(cls):
        if name.startswith("_") and name not in ("__enter__", "__exit__", "__len__", "__bool__", "__call__"):
            continue
        if isinstance(member, property):
            members[name] = "attribute"
        elif inspect.isfunction(member) or inspect.ismethod(member):
            members[name] = _signature(member)
    return members


def commands():
    group = typer.main.get_command(app)
    return {name: _flags(command) for name, command in {"ascend-llm": group, **group.commands}.items()}


def _flags(command):
    flags = {}
    for parameter in command.params:
        need = "required" if parameter.required else f"default {parameter.default!r}"
        if parameter.param_type_name == "argument":
            position = sum(name.startswith("argument") for name in flags)
            flags[f"argument {position}"] = need
        else:
            kind = "switch" if parameter.is_flag else "takes a value"
            flags |= dict.fromkeys([*parameter.opts, *parameter.secondary_opts], f"{kind}, {need}")
    return flags


def environment_variables():
    files = [*ROOT.glob("ascend_llm/**/*.py"), *ROOT.glob("csrc/**/*.cpp"), ROOT / "scripts/setup-env.sh"]
    text = "\n".join(file.read_text("utf-8") for file in [*files, ROOT / "setup.py"])
    return sorted(set(re.findall(r"\b(?:ASCEND_LLM|VLLM)_[A-Z_]+", text)))


def script_flags(path):
    """Those that a Python script's help lists."""
    with (
        mock.patch.object(sys, "argv", [path, "--help"]),
        mock.patch.object(sys, "path", [str(ROOT / "scripts"), *sys.path]),
        contextlib.redirect_stdout(io.StringIO()) as output,
        contextlib.suppress(SystemExit),
    ):
        runpy.run_path(str(ROOT / path), run_name="__main__")
    return sorted(set(re.findall(r"^  (?:-h, )?(--[\w-]+)", output.getvalue(), re.MULTILINE)))
