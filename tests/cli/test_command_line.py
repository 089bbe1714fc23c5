"""The programs as a user meets them: help, version, mistakes, and `mach bench`."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest

TINY_PACK = str(Path(__file__).resolve().parent.parent / "fixtures" / "tiny-pack")
COMMANDS = [
    "serve",
    "run",
    "launch",
    "studio",
    "ps",
    "stop",
    "pull",
    "list",
    "remove",
    "check",
    "devices",
    "doctor",
    "convert",
    "eval",
    "bench",
    "completion",
]


@pytest.fixture
def mach(build, tmp_path):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("MACH_")}
    environment |= {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path), "MACH_DEVICE": "cpu"}

    def run(*arguments, program="mach", stdout=subprocess.PIPE):
        command = [build / program, *arguments]
        return subprocess.run(
            command, stdout=stdout, stderr=subprocess.PIPE, text=True, env=environment, timeout=120
        )

    return run


def bench(mach, *arguments):
    result = mach("bench", TINY_PACK, "--json", *arguments)
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


def test_the_overview_lists_every_command(mach):
    for arguments in [], ["--help"], ["-h"], ["help"]:
        result = mach(*arguments)
        assert result.returncode == 0
        assert re.findall(r"^  (\w+)", result.stdout, re.MULTILINE) == COMMANDS
        assert {len(start) for start in re.findall(r"(?m)^  .*? (?=[A-Z][a-z])", result.stdout)} == {28}


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_help(mach, command):
    result = mach(command, "--no-such-flag", "--help")
    assert result.returncode == 0
    assert f"Usage: mach {command}" in result.stdout
    assert max(map(len, result.stdout.splitlines())) <= 110
    assert mach("help", command).stdout == result.stdout


def test_mach_serve_is_the_serve_command(mach):
    text = mach("--help", program="mach-serve").stdout
    assert text == mach("serve", "--help").stdout
    assert "[env: MACH_PORT]" in text
    assert "--synthetic" not in text


def test_version(mach):
    assert re.fullmatch(r"mach \d+\.\d+\.\d+\n", mach("--version").stdout)
    assert mach("--version", program="mach-serve").stdout == mach("--version").stdout


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["server"], "did you mean 'serve'?"),
        (["bnech"], "did you mean 'bench'?"),
        (["frobnicate"], "mach --help"),
        (["--threads", "1", "bench"], "command before its flags"),
        (["completion", "csh"], "bash|zsh|fish"),
        (["bench"], "--synthetic"),
        (["bench", TINY_PACK, "--synthetic"], "either"),
        (["bench", TINY_PACK, "--synthetic-config", "config.json"], "needs --synthetic"),
        (["bench", TINY_PACK, "--synthetic-bits", "4"], "--synthetic-bits needs --synthetic"),
        (["bench", "--synthetic", "--draft-kind", "dflash2"], "--draft-kind needs --synthetic-draft"),
        (["bench", "--synthetic", "--stream", "2"], "did you mean --streams?"),
        (["bench", "--synthetic", "--streams", "1,0"], "from 1 to 256, not '0'"),
        (["bench", "--synthetic", "--context", "600"], "640 tokens, but --context is 600"),
        (["bench", TINY_PACK, "--depth", "262144"], "the model takes 262144"),
    ],
)
def test_a_mistake_gets_one_line(mach, arguments, words):
    result = mach(*arguments)
    assert (result.returncode, result.stdout) == (2, "")
    assert words in result.stderr
    assert result.stderr.count("\n") == 1


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_output_that_was_lost_is_a_failure(mach):
    with open("/dev/full", "w") as full:
        result = mach("--help", stdout=full)
    assert result.returncode == 1
    assert "cannot write to standard output" in result.stderr


def test_devices_and_needs_as_json(mach):
    devices = {
        each["name"]: each["free_bytes"] for each in json.loads(mach("devices", "--json").stdout)["devices"]
    }
    assert devices["cpu"] > 1e6
    assert [line.split()[0] for line in mach("devices").stdout.splitlines()] == ["DEVICE", *devices]

    for model in json.loads(mach("devices", "--json", f"--reclaim=cpu={10**12}").stdout)["published"]:
        assert [plan["device"] for plan in model["plans"]] == list(devices)
        assert model["plans"][-1]["verdict"] == "fits" and model["plans"][-1]["context"] >= 8192

    facts = json.loads(mach("check", TINY_PACK, "--json").stdout)
    config = json.loads(Path(TINY_PACK, "config.json").read_text())
    config = config.get("text_config", config)
    layers = config["layer_types"].count("full_attention")
    assert facts["token_bytes"] == layers * 2 * config["num_key_value_heads"] * config["head_dim"] * 2
    assert (facts["max_context"], facts["draft"]) == (config["max_position_embeddings"], "")


def test_bench_prints_one_object(mach):
    (result,) = bench(mach, "--prompt", "16", "--generate", "4", "--target-only", "--no-prefix-cache")
    assert result["prefill_tok_s"] > 0
    assert result["decode_tok_s"] > 0
    assert result["peak_memory_bytes"] > 1e6
    assert (result["device"], result["temperature"]) == ("cpu", 1)


def test_bench_runs_every_combination(mach):
    results = bench(mach, "--prompt=8", "--generate=2", "--streams=1,3", "--depth=0,20", "--temperature=0")
    assert [(r["depth"], r["streams"]) for r in results] == [(0, 1), (0, 3), (20, 1), (20, 3)]
    assert all(r["temperature"] == 0 and r["decode_tok_s"] > 0 for r in results)


def test_bench_takes_a_geometry_from_a_config(mach):
    flags = ["bench", "--synthetic", "--device=cpu", "--prompt=8", "--generate=2", "--synthetic-config"]
    for bits in ("1.5", "4"):
        assert mach(*flags, f"{TINY_PACK}/config.json", "--synthetic-bits", bits).returncode == 0
    refused = mach(*flags, f"{TINY_PACK}/tokenizer_config.json")
    assert refused.returncode != 0
    assert "model_type" in refused.stderr


def test_bench_at_its_edges(mach):
    assert bench(mach, "--prompt=1", "--generate=0", "--context=2")[0]["decode_tok_s"] == 0
    assert bench(mach, "--prompt=8", "--generate=4", "--context=12")[0]["decode_tok_s"] > 0


def test_bench_says_when_streams_take_turns(mach):
    result = mach("bench", TINY_PACK, "--prompt=8", "--generate=2", "--streams=3", "--no-continuous-batching")
    assert result.returncode == 0
    assert "only 1 at a time" in result.stderr
    assert result.stdout.splitlines()[-1].split()[:4] == ["3", "0", "8", "2"]
