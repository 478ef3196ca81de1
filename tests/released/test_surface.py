"""All that was released is still there. Additions pass, and removals and changes fail."""

import os

import pytest

from tests.released import surface, uses
from tests.released.holding import changes, keys, released

SURFACE, SERVER = released("surface"), released("server")


def test_python_names_keep_their_signatures_defaults_and_fields():
    # These two defaults became None, which stands for the old value wherever that made sense: 512 tokens on
    # the CPU, and an opened turn unless the last message is to be continued.
    expected = [
        "/ascend_llm.LLM/__init__/max_num_batched_tokens",
        "/ascend_llm.LLM/chat_prompt/add_generation_prompt",
    ]
    found = changes(SURFACE["python"], surface.python_names())
    assert [change.split()[0] for change in found] == expected
    assert all(change.endswith("is 'keyword-only, default None'") for change in found)


def test_commands_keep_their_arguments_flags_and_defaults():
    assert changes(SURFACE["commands"], surface.commands()) == []


def test_environment_variables_keep_their_names():
    assert set(SURFACE["environment"]) <= set(surface.environment_variables())


@pytest.mark.parametrize(("path", "flags"), SURFACE["scripts"].items(), ids=SURFACE["scripts"])
def test_a_documented_script_is_there_with_its_flags(path, flags):
    if path.endswith(".py"):
        assert {"--help", *flags} <= {*surface.script_flags(path)}
    else:
        assert os.access(surface.ROOT / path, os.X_OK)


@pytest.fixture(scope="module")
def request_to_server():
    with uses.server() as request:
        yield request


@pytest.mark.parametrize("exchange", SERVER["exchanges"].values(), ids=SERVER["exchanges"])
def test_the_server_answers_as_it_did(request_to_server, exchange):
    """These requests use every route and field. An error's wording may improve."""
    status, answer = request_to_server(exchange["route"], exchange["body"])
    assert status == exchange["status"], answer
    if status == 200:
        assert changes(exchange["answer"], answer, varying={"id", "created", "cached_tokens"}) == []
    else:
        assert changes(exchange["answer"], answer, varying={"message"}) == []


def test_metrics_keep_their_names_and_types(request_to_server):
    request_to_server("POST /v1/completions", {"prompt": "Hi", "max_tokens": 2})
    _, text = request_to_server("GET /metrics")
    assert changes(SERVER["metrics"], uses.metric_types(text)) == []
    assert 'ascend_llm_requests_total{status="200"}' in text


def test_the_check_itself_allows_additions_and_nothing_else():
    old = {"kept": {"default": 1.0}, "list": [{"a": 1}]}
    assert changes(old, {"kept": {"default": 1.00001, "new": 2}, "list": [{"a": 1, "b": 2}]}) == []
    assert changes(old, {"kept": {"default": 1.1}, "list": [{}]}) == [
        "/kept/default was 1.0 and is 1.1",
        "/list/0/a is gone",
    ]
    assert changes(old, old | {"list": []}) == ["/list was [{'a': 1}] and is []"]
    assert keys(old) == {"/kept", "/kept/default", "/list", "/list/a"}
