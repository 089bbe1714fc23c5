"""bench/perplexity.py, against a server of the tiny pack."""

import json
import math
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from server.serving import COMPLETIONS, PACK, PATIENCE, Server

SCRIPT = Path(__file__).resolve().parents[2] / "bench/perplexity.py"
FUNCTIONS = runpy.run_path(str(SCRIPT))
TEXT = "The light of the sun,\nrefracted by a prism — café."


@pytest.fixture(scope="module")
def server(build):
    with Server(build / "mach-serve", PACK, "--device", "cpu", "--context", "128") as running:
        yield running


def run(tmp_path, data, *arguments):
    (tmp_path / "text").write_bytes(data)
    command = [sys.executable, SCRIPT, tmp_path / "text", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)


@pytest.mark.parametrize("data", [TEXT.replace("\n", "\r\n").encode("utf-8-sig"), TEXT.encode("utf-16")])
def test_it_reports_the_servers_own_scores(server, tmp_path, data):
    reply = server.post(COMPLETIONS, prompt=TEXT, max_tokens=0, echo=True, logprobs=0)
    scores = reply["choices"][0]["logprobs"]["token_logprobs"][1:]
    expected = pytest.approx(math.exp(-sum(scores) / len(scores)))
    assert json.loads(run(tmp_path, data, server.url, server.url).stdout) == {
        "tokens": len(scores),
        "perplexity": expected,
        "other_perplexity": expected,
        "kl_lower_bound": 0,
        "top_token_agreement": 1,
    }


@pytest.mark.parametrize(
    ("data", "words"), [(b"", "no tokens"), (b"\xe9", "UTF-8"), (b"a " * 900, "context")]
)
def test_a_bad_text_gets_one_line(server, tmp_path, data, words):
    result = run(tmp_path, data, server.url)
    assert result.returncode == 1 and words in result.stderr and result.stderr.count("\n") == 1


@pytest.mark.parametrize("size", [1, 2, 7, 1000])
def test_windows_cover_the_text(size):
    pieces = list(FUNCTIONS["windows"](TEXT, size))
    assert "".join(pieces) == TEXT and all(0 < len(piece) <= size for piece in pieces)


def test_divergence_pools_the_tokens_that_are_not_shared():
    p, q = {"a": math.log(0.5), "b": math.log(0.3)}, {"a": math.log(0.25), "c": math.log(0.6)}
    assert FUNCTIONS["divergence"](p, q) == pytest.approx(
        0.5 * math.log(0.5 / 0.25) + 0.5 * math.log(0.5 / 0.75)
    )
