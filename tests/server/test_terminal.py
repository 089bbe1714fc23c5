"""The chat of `mach run`, through a pseudo-terminal."""

import fcntl
import os
import pty
import random
import re
import select
import signal
import socket
import struct
import subprocess
import sys
import termios

import pytest
from serving import END, END_THINK, PACK, PATIENCE, decode, encode

UP, LEFT, HOME, BACKSPACE, ALT_ENTER = "\x1b[A", "\x1b[D", "\x01", "\x7f", "\x1b\r"
PROMPT = b"\n> "

# Makes the terminal the program's own, so that Ctrl-C is a signal.
ADOPT = """import fcntl, os, sys, termios
fcntl.ioctl(0, termios.TIOCSCTTY, 0)
os.execv(sys.argv[1], sys.argv[1:])"""


class Chat:
    def __init__(self, script, record, *flags, model=None):
        self.record, self.seen = record, b""
        self.ours, self.theirs = pty.openpty()
        os.set_blocking(self.ours, False)
        fcntl.ioctl(self.theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
        self.modes = termios.tcgetattr(self.ours)
        command = [
            script.program,
            "run",
            model or script.model,
            "--device=reference",
            "--no-prefix-cache",
            *flags,
        ]
        self.process = subprocess.Popen(
            [sys.executable, "-IS", "-c", ADOPT, *map(str, command)],
            **dict.fromkeys(["stdin", "stdout", "stderr"], self.theirs),
            env=script.env | {"TERM": "xterm", "LC_ALL": "C"},
            start_new_session=True,
        )
        self.read_until(PROMPT)

    def type(self, keys):
        keys = keys.encode(errors="surrogateescape")
        while keys:
            readable, writable, _ = select.select([self.ours], [self.ours], [], PATIENCE)
            assert readable or writable
            if readable:
                self.seen += os.read(self.ours, 65536)
            if writable:
                keys = keys[os.write(self.ours, keys) :]

    def read_until(self, text):
        while text not in self.seen:
            assert select.select([self.ours], [], [], PATIENCE)[0], self.seen
            self.seen += os.read(self.ours, 65536)
        before, _, self.seen = self.seen.partition(text)
        return before.decode(errors="replace")

    def enter(self, keys):
        """What is shown until the next prompt."""
        self.record.write_text("")
        self.type(keys + "\r")
        return self.read_until(PROMPT)

    def prompt(self):
        return decode(list(map(int, self.record.read_text().split())))

    def ask(self, keys):
        """The user's messages, as the model then gets them."""
        self.enter(keys)
        return re.findall(r"<\|im_start\|>user\n(.*?)<\|im_end\|>", self.prompt(), re.DOTALL)

    def finish(self):
        """The exit status. The terminal must be as it was found."""
        self.read_until(b"\x1b[?2004l")
        assert termios.tcgetattr(self.ours) == self.modes
        return self.process.wait(PATIENCE)


@pytest.fixture
def start(script, tmp_path):
    chats = []

    def start(*flags, model=None):
        script.say("Hm.", END_THINK, "Yes\x1b[2J.", END, record=str(tmp_path / "record"))
        chats.append(Chat(script, tmp_path / "record", *flags, model=model))
        return chats[-1]

    yield start
    for chat in chats:
        chat.process.kill()
        os.close(chat.ours)
        os.close(chat.theirs)
        chat.process.wait()


def bracketed(text):
    return "\x1b[200~" + text.replace("\n", "\r") + "\x1b[201~"


def test_editing_and_history(start):
    chat = start()
    assert chat.ask(f"cafe{BACKSPACE}é 日語{LEFT}本{HOME}A ") == ["A café 日本語"]
    assert chat.ask(f"{UP}!") == ["A café 日本語", "A café 日本語!"]
    page_up, shift_up, alt_left = "\x1b[5~", "\x1b[1;2A", "\x1b[1;3D"
    assert chat.ask(f"one{page_up} two{shift_up}{alt_left}+")[2:] == ["one +two"]
    assert chat.ask("b\x1b[7~a\x1b[8~c")[3:] == ["abc"], "rxvt's Home and End"
    assert "Yes[2J." in chat.enter("a"), "the model cannot steer the terminal"
    chat.type("\x04")
    assert chat.finish() == 0


def test_a_message_may_have_several_lines(start):
    chat = start()
    assert chat.ask(f"one{ALT_ENTER}two") == ["one\ntwo"]
    assert chat.ask(f"see {bracketed('a' + chr(10) + chr(9) + 'b')} ok")[1:] == ["see a\n\tb ok"]
    assert chat.ask("three\r\nfour")[2:] == ["three\nfour"], "a paste that the terminal does not mark"
    for line in '"""', "/bye", "", "end":
        chat.type(line + "\r")
        chat.read_until(b"... ")
    assert chat.ask('"""')[3:] == ["/bye\n\nend"]


def test_quotes_hold_docstrings_and_system_prompts(start):
    chat = start()
    code = 'def f():\n    """Why."""'
    chat.type('"""' + bracketed(code) + "\r")
    chat.read_until(b"... ")
    assert chat.ask('"""') == [code]
    for text in '"""Why."""\nimport os', '"""Why."""\n' + code:
        assert chat.ask(bracketed(text))[-1] == text
    chat.type('/system """a\r')
    chat.read_until(b"... ")
    chat.enter('b"""')
    assert chat.ask('"""c"""')[-1] == "c" and chat.prompt().startswith("<|im_start|>system\na\nb<|im_end|>")


@pytest.mark.parametrize("mark", [bracketed, str])
@pytest.mark.parametrize("separators", [" ", " \t\n"])
def test_a_paste_of_100_kb_arrives_whole(start, mark, separators):
    draw = random.Random(1)
    text = (
        "".join(draw.choice(["the", "é", "日本", "x=1"]) + draw.choice(separators) for _ in range(25000))
        + "end"
    )
    assert len(text.encode()) > 100_000
    chat = start()
    assert chat.ask(mark(text)) == [text]
    chat.enter("/clear")
    assert chat.ask(f"{UP}{UP}?") == [text + "?"]


@pytest.mark.parametrize(
    ("text", "labelled"),
    [("a" * 1000, False), ("a" * 1001, True), ("a\n" * 9 + "a", False), ("a\n" * 10 + "a", True)],
    ids=range(4),
)
def test_only_a_long_paste_is_shown_as_a_label(start, text, labelled):
    chat = start()
    assert ("[paste 1:" in chat.enter(bracketed(text))) == labelled
    assert f"user\n{text}<|im_end|>" in chat.prompt()


def test_a_paste_is_not_lost_with_a_piece_of_its_label(start):
    chat = start()
    assert "was changed" in chat.enter(bracketed("a" * 2000) + BACKSPACE) and not chat.prompt()
    assert chat.ask(UP + "]") == ["a" * 2000]


def test_ctrl_c_drops_a_line_or_stops_a_reply(start, script):
    chat = start()
    chat.type("half")
    chat.read_until(b"half")
    chat.type("\x03")
    chat.read_until(PROMPT)
    assert chat.ask("whole") == ["whole"]

    script.say(END_THINK, "z", step_ms=20)
    chat.type("Go on\r")
    chat.read_until(b"z")
    chat.type("\x03")
    assert "cut off" not in chat.read_until(PROMPT)
    chat.type("/bye\r")
    assert chat.finish() == 0


def test_a_long_line_that_is_pasted_during_a_reply_is_not_cut(start, script):
    chat = start("--max-tokens", 20)
    script.say(END_THINK, "z", step_ms=10, record=str(chat.record))
    chat.type("Go on\r")
    chat.read_until(b"z")
    chat.type("~" * 9000)
    chat.read_until(PROMPT)
    assert chat.ask("") == ["Go on", "~" * 9000]


def test_slash_commands_never_reach_the_model(start):
    chat = start()
    for command, shown in ("/help", "/clear"), ("/claer", "did you mean /clear?"), ("/think", "/think off"):
        assert shown in chat.enter(command) and not chat.prompt()
    assert chat.ask("/etc/hosts?") == ["/etc/hosts?"]
    assert "Show this text" in chat.enter(bracketed("/help\n")) and not chat.prompt()
    for message in "/exit status 1 means what?", "/clear the table\nplease":
        assert "takes no text" in chat.enter(bracketed(message)) and not chat.prompt()
    assert chat.ask(f"{UP}{HOME} ") == ["/etc/hosts?", " /clear the table\nplease"]
    for command in "/clear", "/system Be brief.", "/think off":
        chat.enter(command)
    assert "tokens/s" not in chat.enter("a")
    assert chat.prompt().startswith("<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\na<")
    assert chat.prompt().endswith("</think>\n\n")
    chat.enter("/stats")
    assert re.search(r"\d+ generated, at [\d.]+ tokens/s", chat.enter("b"))


def test_clear_forgets_the_images(start):
    chat = start("--image", PACK.parent / "expected/image.png", model=PACK.parent / "tiny-multimodal")
    assert "<|vision_start|>" in chat.ask("a")[0]
    chat.enter("/clear")
    assert chat.ask("b") == ["b"]


def test_a_full_context_forgets_the_oldest_turns(start):
    chat = start("--context", 400)
    a, b, c = "~" * 200, "^" * 20, "|" * 70
    assert chat.ask(a) == [a] and chat.ask(b) == [a, b]
    assert "does not fit" in chat.enter("~" * 400) and "not valid UTF-8" in chat.enter(bracketed("\udcff"))
    assert "forgets the first 1 of 2 turns" in chat.enter(c)
    assert chat.ask("d") == [b, c, "d"]


def test_a_signal_leaves_the_terminal_as_it_was(start):
    chat = start()
    chat.process.terminate()
    assert chat.finish() == -signal.SIGTERM


def test_the_chat_outlives_the_server_that_it_used(start, script):
    with script.serve("--no-prefix-cache") as server:
        chat = start()
        assert chat.ask("a") == ["a"]
        server.wait_for("POST /v1/chat/completions 200")
    with socket.create_server(("127.0.0.1", server.port)) as successor:
        assert chat.ask("b") == ["a", "b"]
        assert not select.select([successor], [], [], 0)[0], "whatever has the port now is told nothing"


def test_the_chat_outlives_a_server_that_dies_in_mid_reply(start, script):
    with script.serve("--no-prefix-cache") as server:
        chat = start()
        script.say(END_THINK, "z", step_ms=20)
        chat.type("a\r")
        chat.read_until(b"z")
        server.process.kill()
        server.finish()
        assert "lost the server" in chat.read_until(PROMPT)
    script.say(END_THINK, "Yes.", END, record=str(chat.record))
    assert chat.ask("b") == ["a", "b"]


@pytest.mark.skipif(sys.platform != "linux", reason="the scripted GPU needs a linker that wraps symbols")
def test_the_chat_outlives_a_gpu_that_is_lost_in_mid_reply(start, script, monkeypatch):
    monkeypatch.setitem(script.env, "MACH_TEST_FREE", "900000000 900000000")
    chat = start("--device=auto", "--target-only")
    script.say(END_THINK, "Yes.", END, on_gpu=[END_THINK, *encode("No"), -1], record=str(chat.record))
    assert "the GPU was lost" in chat.enter("a")
    assert chat.ask("b") == ["a", "b"]
