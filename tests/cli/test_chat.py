"""`ascend-llm chat`, through a pipe and through a terminal."""

import fcntl
import os
import pty
import re
import select
import shutil
import subprocess
import termios
import time

import psutil
import pytest

from ascend_llm import LLM
from tests.cli.conftest import COMMAND
from tests.tiny import edit_json

SYSTEM = {"role": "system", "content": "Be brief."}


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


@pytest.fixture
def conversations(monkeypatch):
    """The messages of each turn that ran."""
    ran, chat_prompt, stream = [], LLM.chat_prompt, LLM.stream
    monkeypatch.setattr(
        LLM, "chat_prompt", lambda llm, m, **options: chat_prompt(llm, m, **options) | {"from": m}
    )
    monkeypatch.setattr(
        LLM, "stream", lambda llm, p, params: (stream(llm, p, params), ran.append(p["from"]))[0]
    )
    return ran


def test_each_answer_sees_the_whole_conversation(cli, model, expected):
    stdin = "\ufeff你好\r\n\r\nline one\\\r\nline two".encode()
    code, out, err = cli("chat", model, "--system", "Be brief.", "--max-tokens", 4, stdin=stdin)
    first = expected([SYSTEM, user("你好")]).text
    second = expected([SYSTEM, user("你好"), assistant(first), user("line one\nline two")]).text
    assert (code, out, err.count("new tokens")) == (0, f"{first}\n{second}\n", 2)


def test_commands(cli, model, conversations):
    stdin = b"a\nb\n/undo\nc\n/clear\n/undo\n/usr/bin is?\n/nope\n/exit\nunread\n"
    code, _, err = cli("chat", model, "--max-tokens", 2, stdin=stdin)
    asked = [[message["content"] for message in messages[::2]] for messages in conversations]
    assert (code, asked) == (0, [["a"], ["a", "b"], ["a", "c"], ["/usr/bin is?"]])
    assert "There is no command /nope" in err


def test_a_refused_message_leaves_the_history_as_it_was(cli, model, conversations):
    code, _, err = cli("chat", model, "--max-tokens", 2, stdin=b"a\n" + b"x" * 2000 + b"\n\xff\nb\n")
    assert code == 1 and "leaves no room" in err and "not valid Unicode" in err
    assert conversations[-1][::2] == [user("a"), user("b")]


def test_a_full_context_drops_the_oldest_turns_but_not_the_system_message(cli, model, conversations):
    stdin = "".join(f"question {turn}\n" for turn in range(10)).encode()
    arguments = ["--system", "Be brief.", "--max-model-len", 200, "--max-tokens", 8, "--ignore-eos"]
    code, _, err = cli("chat", model, *arguments, stdin=stdin)
    assert (code, err.count("8 new tokens")) == (0, 10)
    assert "oldest turns dropped" in err
    system, *kept = conversations[-1]
    assert system == SYSTEM and 1 < len(kept) < 19
    assert kept[::2] == [user(f"question {turn}") for turn in range(10)][-len(kept[::2]) :]


class Terminal:
    def __init__(self, *arguments):
        self._screen, own = pty.openpty()
        self._unread = b""
        self.process = subprocess.Popen(
            [*COMMAND, *map(str, arguments)],
            stdin=own,
            stdout=own,
            stderr=own,
            env=os.environ | {"TERM": "xterm", "LC_ALL": "C.UTF-8", "INPUTRC": os.devnull},
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),  # so that Ctrl-C is a signal
        )
        os.close(own)

    def type(self, keys):
        os.write(self._screen, keys.encode())

    def until(self, pattern):
        """What is shown up to the pattern's end. The time limit only keeps a failure from hanging."""
        while not (match := re.search(pattern.encode(), self._unread)):
            assert select.select([self._screen], [], [], 120)[0], self._unread
            self._unread += os.read(self._screen, 4096)
        shown, self._unread = self._unread[: match.end()], self._unread[match.end() :]
        return shown.decode(errors="replace")

    def until_waiting(self):
        """Python's readline misses a signal that comes between a key's echo and its wait for the next key."""
        while psutil.Process(self.process.pid).status() == psutil.STATUS_RUNNING:
            time.sleep(0.001)

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self._screen)


def test_line_editing_streaming_and_ctrl_c_in_a_terminal(model, tmp_path):
    # A question that ends in "?" is refused with the conversation's questions, which shows what was typed.
    folder = shutil.copytree(model, tmp_path / "model")
    template = (
        "{% if messages[-1].content.endswith('?') %}"
        "{{ raise_exception(messages[::2] | map(attribute='content') | list | tojson) }}{% endif %}Hi"
    )
    edit_json(folder / "tokenizer_config.json", chat_template=template)
    edit_json(folder / "config.json", max_position_embeddings=100_000)
    endless = ["--max-tokens", 99_000, "--ignore-eos", "--temperature", 1, "--seed", 0, "--threads", 1]
    terminal = Terminal("chat", folder, *endless)

    def typed(keys):
        terminal.until(">>> ")
        terminal.type(keys)
        return terminal.until(r"these messages: .*\]").rpartition("these messages: ")[2]

    try:
        assert typed("好x世\x7f\x7f?\x01你\r") == '["你好?"]'  # backspace, and Ctrl-A for the line's start
        assert typed("\x1b[A\x1b[D!\r") == '["你好!?"]'  # up for the last line, then left
        assert typed("\x1b[200~one\rtwo?\x1b[201~\r") == r'["one\ntwo?"]'  # a paste

        terminal.until(">>> ")
        terminal.type("go\r")
        terminal.until(r"go\r\n")
        answer = terminal.until(r"(?s).{600}")  # it streams, for it is far from its end
        terminal.type("\x03")
        answer += terminal.until(r"\[stopped\]")
        assert r"\x" in answer and not re.search("[\x00-\x08\x0e-\x1a]", answer)

        terminal.until(">>> ")
        terminal.type("abandoned")
        terminal.until("abandoned")
        terminal.until_waiting()
        terminal.type("\x03")
        assert typed("and?\r") == '["go", "and?"]'
        terminal.until(">>> ")
        terminal.type("\x04")
        assert terminal.process.wait(120) == 0
    finally:
        terminal.close()
