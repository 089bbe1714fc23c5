"""The whole program, on the emulator."""

import subprocess

import pytest
from serving import CHAT, HELLO, PACK, PATIENCE, Server, environment, refusal

LOG = "gemv.metal:7:2: error: the first\n  ^\ngemm.metal:9:1: error: the second"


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


def test_it_serves(mach):
    with Server(mach, "serve", PACK, "--device", "metal", "--context", "256") as server:
        server.wait_for("emulated Apple GPU")
        first, second = complete(server), complete(server)
    assert first.usage.completion_tokens == 4
    assert first.choices[0].message == second.choices[0].message


def test_auto_warns_and_serves_if_the_kernels_do_not_compile(mach):
    with Server(
        mach, "serve", PACK, "--context", "256", env=environment(MOCK_METAL_COMPILER_LOG=LOG)
    ) as server:
        server.wait_for(
            "^warning: not using Metal: Metal cannot compile the kernels .*: gemv.metal:7:2: error"
        )
        assert complete(server).usage.completion_tokens == 4


def test_a_killed_command_buffer_ends_a_server_and_at_the_start_auto_goes_on(mach, tmp_path):
    command = [mach, "serve", PACK, "--context", "256"]
    env = environment(MOCK_METAL_KILL_FILE=str(tmp_path / "kill"))
    cause = "macOS stopped the work of the emulated Apple GPU: Impacting Interactivity"
    with Server(*command, env=env) as server:
        (tmp_path / "kill").touch()
        assert cause in refusal(server.request("POST", CHAT, {"messages": HELLO}), 500)["message"]
        assert server.finish() == 1
        assert server.log[-1].startswith(f"error: {cause}")
    with Server(*command, env=env) as server:
        server.wait_for(f"^warning: not using Metal: {cause}")
        assert complete(server).usage.completion_tokens == 4


def test_the_doctor_prints_the_compilers_log(mach):
    env = environment(MOCK_METAL_COMPILER_LOG=LOG)
    result = subprocess.run(
        [mach, "doctor", PACK], capture_output=True, text=True, env=env, timeout=5 * PATIENCE
    )
    assert result.returncode == 1
    assert "FAILED: Metal cannot compile the kernels" in result.stdout
    assert all(line in result.stderr for line in LOG.splitlines())
