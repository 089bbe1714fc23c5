"""The whole program, on the emulator."""

import json
import subprocess
import time

import pytest
from serving import (
    CHAT,
    COMPLETIONS,
    FIXTURES,
    HELLO,
    PACK,
    PATIENCE,
    Server,
    environment,
    read_until,
    refusal,
)

LOG = "gemv.metal:7:2: error: the first\n  ^\ngemm.metal:9:1: error: the second"
KILLED = "macOS stopped the work of the emulated Apple GPU: Impacting Interactivity"


@pytest.fixture
def mach(build):
    if "MACH_METAL_EMULATOR:BOOL=ON" not in (build / "CMakeCache.txt").read_text():
        pytest.skip("this build has no emulator of Metal")
    return build / "mach"


def complete(server):
    return server.client.chat.completions.create(
        model=server.model,
        messages=[{"role": "user", "content": "Hi"}],
        max_completion_tokens=4,
        temperature=0,
    )


def device_of(server):
    return json.loads(server.request("GET", "/v1/capabilities").data)["serving"]["device"]


def test_it_serves(mach):
    with Server(mach, "serve", PACK, "--device", "metal", "--context", "256") as server:
        server.wait_for("emulated Apple GPU")
        first, second = complete(server), complete(server)
    assert first.usage.completion_tokens == 4
    assert first.choices[0].message == second.choices[0].message


def test_beside_a_draft_batching_and_the_disk_cache_change_no_bit(mach, tmp_path):
    command = [mach, "serve", PACK, "--device", "metal", "--context", "256", "--disk-kv-dir", tmp_path]
    command += ["--draft-dir", FIXTURES / "tiny-draft", "--draft-block", 2]
    body = {"prompt": "\1" * 66, "max_tokens": 3, "seed": 1, "logprobs": 2}
    with Server(*command) as server:
        alone = server.post(COMPLETIONS, **body)
        assert json.loads(server.request("GET", "/v1/stats").data)["specdec_drafted"]
    with Server(*command) as server:
        batched = server.post(COMPLETIONS, **body | {"prompt": [body["prompt"], "a"]})
    assert batched["usage"]["prompt_tokens_details"]["cached_tokens"] == 65
    assert batched["choices"][0] == alone["choices"][0]


def test_auto_warns_and_serves_if_the_kernels_do_not_compile(mach):
    with Server(
        mach, "serve", PACK, "--context", "256", env=environment(MOCK_METAL_COMPILER_LOG=LOG)
    ) as server:
        server.wait_for(
            "^warning: not using Metal: Metal cannot compile the kernels .*: gemv.metal:7:2: error"
        )
        assert complete(server).usage.completion_tokens == 4


def test_a_killed_command_buffer_ends_a_server_on_metal_and_at_the_start_auto_goes_on(mach, tmp_path):
    command = [mach, "serve", PACK, "--context", "256"]
    env = environment(MOCK_METAL_KILL_FILE=str(tmp_path / "kill"))
    with Server(*command, "--device", "metal", env=env) as server:
        (tmp_path / "kill").touch()
        assert KILLED in refusal(server.request("POST", CHAT, {"messages": HELLO}), 500)["message"]
        assert server.finish() == 1
        assert server.log[-1].startswith(f"error: {KILLED}")
    with Server(*command, env=env) as server:
        server.wait_for(f"^warning: not using Metal: {KILLED}")
        assert complete(server).usage.completion_tokens == 4


def test_after_a_killed_command_buffer_auto_serves_what_the_cpu_would(mach, tmp_path):
    command = [mach, "serve", PACK, "--context", "256"]
    body = {"prompt": "\1" * 70, "max_tokens": 2, "seed": 1, "logprobs": 2}
    with Server(*command, "--device", "cpu") as server:
        expected = server.post(COMPLETIONS, **body)

    kill = tmp_path / "kill"
    command += ["--disk-kv-dir", tmp_path / "kv", "--idle-unload", 1]
    with Server(*command, env=environment(MOCK_METAL_KILL_FILE=str(kill))) as server:
        with server.send(COMPLETIONS, **body | {"max_tokens": 150, "ignore_eos": True}) as in_flight:
            while not json.loads(server.request("GET", "/v1/cache/stats").data)["disk"]["writes"]:
                time.sleep(0.1)
            kill.touch()
            answer = read_until(in_flight, b"device_lost").decode()
        assert answer.startswith("HTTP/1.1 503") and KILLED in answer
        kill.unlink()

        reply = server.post(COMPLETIONS, **body)
        assert (reply["choices"], reply["usage"]) == (expected["choices"], expected["usage"])
        warning = server.wait_for(f"^warning: giving up Metal for the next device: {KILLED}")
        server.wait_for("^unloaded the model", server.log.index(warning.string))
        assert server.post(COMPLETIONS, **body)["choices"] == expected["choices"]
        assert device_of(server) == "cpu"


def test_auto_goes_on_if_a_command_buffer_is_killed_as_an_idle_model_loads(mach, tmp_path):
    env = environment(MOCK_METAL_KILL_FILE=str(tmp_path / "kill"))
    with Server(mach, "serve", PACK, "--context", "256", "--idle-unload", 0.1, env=env) as server:
        server.wait_for("^unloaded the model")
        assert device_of(server) == "metal"
        (tmp_path / "kill").touch()
        assert complete(server).usage.completion_tokens == 4 and device_of(server) == "cpu"
        server.wait_for(f"^warning: giving up Metal for the next device: {KILLED}")


def test_the_doctor_prints_the_compilers_log(mach):
    env = environment(MOCK_METAL_COMPILER_LOG=LOG)
    result = subprocess.run(
        [mach, "doctor", PACK], capture_output=True, text=True, env=env, timeout=5 * PATIENCE
    )
    assert result.returncode == 1
    assert "FAILED: Metal cannot compile the kernels" in result.stdout
    assert all(line in result.stderr for line in LOG.splitlines())
