"""What the original Mach's scripts and clients rely on. docs/guide.md names what differs."""

import json
import os
import subprocess
import time
from itertools import groupby

import pytest
from mock_hub import MockHub, User, read_folder
from serving import CHAT, COMPLETIONS, END, END_THINK, FIXTURES, HELLO, PACK, PATIENCE, Server, environment

TOOLS = [{"type": "function", "function": {"name": "look"}}]
WARM = "/v1/cache/warm_prefix"


def run(*command, **variables):
    return subprocess.run(
        list(map(str, command)),
        input="",
        capture_output=True,
        encoding="utf-8",
        env=environment(MACH_DEVICE="cpu", MACH_THREADS="1", **variables),
        timeout=PATIENCE,
    )


@pytest.fixture
def fast(build):
    """The tiny pack on the CPU, in a server that `mach generate` cannot find."""
    with Server(
        build / "mach-serve", PACK, "--device=cpu", "--threads=1", env=environment(XDG_CACHE_HOME="/dev/null")
    ) as server:
        yield server


def get(server, path):
    return json.loads(server.request("GET", path).data)


def plain(text):
    return text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\n")


def test_generate_is_greedy_and_brief(build, fast):
    reply = fast.post(CHAT, messages=HELLO, temperature=0, max_tokens=64)["choices"][0]["message"]["content"]
    assert plain(run(build / "mach", "generate", PACK, "-p", "Hello").stdout) == plain(reply)


def test_generate_leaves_the_input_of_a_loop_alone(script):
    script.say(END_THINK, "Yes.", END)
    loop = 'printf "a\\nb\\n" | while read -r line; do "$@" -p "$line"; done'
    result = run(
        "sh", "-c", loop, "-", script.program, "generate", script.model, MACH_TEST_SCRIPT=str(script.file)
    )
    assert result.stdout == "Yes.\n" * 2


def test_generate_takes_raw_text_and_penalties(build, fast):
    settings = {
        "temperature": 1,
        "seed": 1,
        "max_tokens": 30,
        "min_p": 0.2,
        "repetition_penalty": 1.5,
        "presence_penalty": -1,
    }
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    result = run(build / "mach-generate", "--checkpoint", PACK, "-p", "Once", "--raw-prompt", *flags)
    assert plain(result.stdout) == plain(
        fast.post(COMPLETIONS, prompt="Once", **settings)["choices"][0]["text"]
    )


def test_commands_are_programs_too(build, tmp_path):
    assert run(build / "mach-models", "--json", HF_HOME=str(tmp_path), HOME=str(tmp_path)).stdout == "[]\n"
    assert "for 1000 tokens" in run(build / "mach-check", PACK, "--context-length", 1000).stdout
    for program in "mach", "mach-serve", "mach-check":
        assert run(build / program, "-V").stdout == run(build / "mach", "--version").stdout
    assert "--model-id" not in run(build / "mach-serve", "--help").stdout


def test_a_start_up_script_works(build):
    tuning = {
        "--backend": "production",
        "--profile": "production",
        "--prefix-cache-max-entries": 8,
        "--wired-gb": 12,
        "--prefill-chunk-size": 512,
        "--turboquant-bits": 4,
    }
    flags = ["--checkpoint", PACK, "--model-id", "mine", "--default-top-k", 1, "--max-tokens-cap", 5]
    flags += [
        "--draft-dir",
        FIXTURES / "tiny-draft",
        "--block-size",
        6,
        "--draft-quant",
        "w4",
        "--prefix-cache",
    ]
    flags += ["--device", "cpu", *(word for pair in tuning.items() for word in pair)]
    with Server(build / "mach-serve", *flags) as server:
        for flag in tuning:
            assert sum(line.startswith(f"warning: {flag} has no effect") for line in server.log) == 1
        replies = [
            server.post(CHAT, messages=HELLO, ignore_eos=True, **limit) for limit in ({}, {"max_tokens": 6})
        ]
        assert [(each["model"], each["usage"]["completion_tokens"]) for each in replies] == [("mine", 5)] * 2
        assert replies[0]["choices"] == replies[1]["choices"], "top-k 1 is greedy"
        assert (
            server.post(CHAT, messages=HELLO, max_tokens=4, ignore_eos=True)["usage"]["completion_tokens"]
            == 4
        )
        serving = get(server, "/v1/capabilities")["serving"]
        assert (serving["decode_path"], serving["speculation"]["block"]) == ("specdec-v7", 6)


def test_start_up_reports_every_phase_in_order(build, tmp_path):
    prefix = "@mach-startup-progress/v1 "
    with MockHub(read_folder(PACK)) as hub:
        command = [build / "mach-serve", hub.model, "--startup-progress-jsonl", "--device=cpu"]
        env = User(build, tmp_path, hub.url).environment
        with Server(*command, env=env, stdout=subprocess.PIPE) as server, server.process.stdout as output:
            os.set_blocking(output.fileno(), False)  # so that only what was flushed counts
            lines = output.buffer.read().decode().splitlines()
    assert all(line.startswith(prefix) for line in lines)
    events = [json.loads(line.removeprefix(prefix)) for line in lines]
    assert [phase for phase, _ in groupby(event["phase"] for event in events)] == [
        "preparing",
        "configuring_experts",
        "loading_weights",
        "loading_tokenizer",
        "warming_up",
        "starting_server",
    ]
    last = [event for event in events if "completed" in event][-1]
    assert (last["phase"], last["unit"]) == ("preparing", "bytes") and last["completed"] == last["total"] > 0


@pytest.mark.parametrize("flag", ["--turboquant-kv", "--suppress-duplicate-failed-tool-calls"])
def test_a_feature_that_we_lack_is_refused_by_name(build, flag):
    result = run(build / "mach-serve", PACK, flag)
    assert result.returncode == 2 and "does not support" in result.stderr and flag in result.stderr


def test_the_log_level(build):
    command = [build / "mach", "generate", PACK, "-p", "a", "--raw-prompt", "--max-tokens", 1]
    assert "warning: " in run(*command, "--log-level", "WARNING").stderr
    assert (
        run(*command, "--log-level", "CRITICAL").stderr == run(*command, MACH_LOG_LEVEL="ERROR").stderr == ""
    )


def test_thinking_can_be_off_for_tools(script):
    script.say(END)
    with script.serve("--disable-thinking-for-tools") as server:
        for body, thinks in (
            ({}, True),
            ({"tools": TOOLS}, False),
            ({"tools": TOOLS, "enable_thinking": True}, True),
        ):
            assert script.prompt(server, CHAT, messages=HELLO, **body).endswith("<think>\n") == thinks


def test_the_switch_for_reasoning_and_efforts_in_any_case(script, scripted):
    script.say(END)
    for name, value, thinks in (
        ("reasoning", True, True),
        ("reasoning", False, False),
        ("reasoning_effort", "NONE", False),
        ("reasoning_effort", "Max", True),
    ):
        assert script.prompt(scripted, CHAT, messages=HELLO, **{name: value}).endswith("<think>\n") == thinks


def test_capabilities(scripted):
    found = get(scripted, "/v1/capabilities")
    reasoning, serving = found["arch"]["reasoning"], found["serving"]
    assert (found["supported"], reasoning["mandatory"], reasoning["default_effort"]) == (True, False, "high")
    for effort in reasoning["supported_efforts"]:
        scripted.post("/tokenize", messages=HELLO, reasoning_effort=effort)
    assert (serving["decode_path"], serving["continuous_batching"]) == ("target-only", True)
    assert serving["continuous_batching_max_batch_size"] == serving["max_streams"]


def test_statistics(script):
    said = script.say(END_THINK, "Yes.", END)
    with script.serve() as server:
        assert get(server, "/v1/stats")["last_completion"] is None
        for limit, source in (99, "eos"), (2, "length"):
            usage = server.post(CHAT, messages=HELLO, max_tokens=limit)["usage"]
            last = get(server, "/v1/stats")["last_completion"]
            assert (last["prompt_tokens"], last["stop_source"]) == (usage["prompt_tokens"], source)
            assert (
                last["completion_tokens"] == min(limit, len(said)) == round(last["tok_s"] * last["elapsed_s"])
            )
        cache = get(server, "/v1/cache/stats")
        assert cache["last_completion"] == last
        assert cache["specdec_prefix_cache"]["prefill_tokens_saved"] == cache["cached_tokens"] > 0


def test_a_long_warm_up_goes_on_after_its_answer(script):
    script.say(END, step_ms=300)
    system = {"role": "system", "content": "~" * 2000}
    with script.serve("--target-only", "--idle-unload", 0.2, "--disk-kv-budget-gb", 0) as server:
        assert get(server, f"{WARM}?prefix_hash=unknown")["state"] == "idle"
        seen = [server.post(WARM, messages=[system, *HELLO])]
        deadline = time.monotonic() + PATIENCE
        while seen[-1]["state"] in ("queued", "running") and time.monotonic() < deadline:
            time.sleep(0.02)
            seen.append(get(server, f"{WARM}?prefix_hash={seen[0]['prefix_hash']}"))
        assert seen[0]["progress"] < 1 and any(0 < each["progress"] < 1 for each in seen)
        assert (seen[-1]["state"], seen[-1]["progress"]) == ("ready", 1)
        assert seen[-1]["done_tokens"] == seen[0]["prompt_tokens"]
        server.wait_for("^unloaded the model", len(server.log) - 1)


def test_a_warm_up_serves_another_question_and_may_be_waited_for(script):
    script.say(END, step_ms=200)
    system = {"role": "system", "content": "~" * 2000}
    with script.serve("--target-only") as server:
        assert server.post(WARM, messages=[system, *HELLO], wait=True)["state"] == "ready"
        usage = server.post(CHAT, messages=[system, {"role": "user", "content": "Other"}], max_tokens=1)[
            "usage"
        ]
        assert usage["prompt_tokens_details"]["cached_tokens"] > 2000
        server.post(
            WARM, messages=[{"role": "user", "content": "^" * 3000}]
        )  # and it stops with that running
