"""`tilewright chat`, in a process of its own."""

import os
import pty
import re
import select
import shlex
import signal
import subprocess
import sys

import pytest
from seeded_models import RECITED

from support import ROOT
from tilewright_llm.command import chat

SPEED = r"\[\d+ tokens at [\d.]+ tokens/s; prompt of (\d+) at \d+ tokens/s"


@pytest.fixture
def command(reciter, reciter_folder, shared_cache, monkeypatch):
    """The model is in the cache already."""
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(shared_cache))
    return [sys.executable, "-m", "tilewright", "chat", "--threads", "1", str(reciter_folder)]


def run(command, piped=b""):
    done = subprocess.run(command, input=piped, capture_output=True, timeout=120)
    return done.returncode, done.stdout.decode(), done.stderr.decode()


def test_a_prompt_and_piped_input_are_one_message(command, reciter):
    status, out, err = run([*command, "ab", "--stop", "k"], b"c\n\xff\n")
    assert (status, out) == (0, "é中🙂 o\n")
    message = {"role": "user", "content": "ab\n\nc\n\N{REPLACEMENT CHARACTER}"}
    assert int(re.match(SPEED, err)[1]) == len(reciter.tokenizer.encode_chat([message]))


def test_each_piped_line_is_a_turn_and_one_that_fails_loses_nothing(command):
    lines = ["a", "x" * 200, "", "a", "/clear", "a", "/exit", "a"]
    status, out, err = run([*command, "--context", "100"], "\n".join(lines).encode())
    assert (status, out) == (1, f"{RECITED}\n" * 3)
    assert "error: the context is full: it has room for 100 tokens" in err
    first, later, cleared = map(int, re.findall(SPEED, err))
    assert (later, cleared) == (first + 2, first)  # A later turn also closes the one before.


@pytest.mark.parametrize("page", ["docs/language-models.md", "plugins/llm/README.md"])
def test_the_documented_commands_parse(page):
    lines = re.findall(r"^tilewright chat ([^<\n]*)", (ROOT / page).read_text(), re.MULTILINE)
    assert lines
    for line in lines:
        chat.make_context("chat", shlex.split(line, comments=True))


def test_a_model_that_cannot_be_loaded_gives_one_line(command, tmp_path):
    status, out, err = run([*command[:-1], str(tmp_path / "absent.gguf")])
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert err.startswith(f"error: {tmp_path}/absent.gguf: there is no such file")


def test_at_a_terminal_ctrl_c_stops_a_reply_and_ctrl_d_leaves(command):
    ours, theirs = pty.openpty()
    arguments = [*command, "--raw", "--context", "100000"]
    with subprocess.Popen(arguments, stdin=theirs, stdout=theirs, stderr=theirs) as process:
        unread = bytearray()

        def expect(text):
            while text not in unread:
                assert select.select([ours], [], [], 60)[0], bytes(unread)
                unread.extend(os.read(ours, 65536))
            del unread[: unread.index(text) + len(text)]

        try:
            expect(b"> ")
            os.write(ours, b"Z\n")
            expect(rb"\x1b\x1b")  # A control character is shown as an escape.
            process.send_signal(signal.SIGINT)
            expect(b"unfinished]")
            expect(b"> ")
            os.write(ours, b"o\n")
            expect(b"k!")
            expect(b"> ")
            os.write(ours, b"\x04")
            assert process.wait(60) == 0
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)
