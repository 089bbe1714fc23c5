"""Going on with the next device when a GPU is lost, on a machine with scripted GPUs."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from serving import (
    CHAT,
    COMPLETIONS,
    END,
    END_THINK,
    HELLO,
    MESSAGES,
    PACK,
    PATIENCE,
    RESPONSES,
    Server,
    encode,
    pack_with,
    read_until,
    refusal,
)

pytestmark = pytest.mark.skipif(
    sys.platform != "linux", reason="the scripted GPU needs a linker that wraps symbols"
)

LOSE = -1
CAUSE = "the scripted device is lost"
ASK_AGAIN = f"the GPU was lost, so ask again: {CAUSE}"
AMPLE, SCANT = 2_000_000_000, 400_000_000
ON_CUE = {"cues": encode("~"), "on_cue": [LOSE]}
FATAL, ENDLESS = {"prompt": "~"}, {"prompt": "a", "max_tokens": 1 << 30}


def machine(script, *free):
    """With so many bytes free on each GPU, and then on the CPU."""
    return script.env | {"MACH_TEST_FREE": " ".join(map(str, free or (AMPLE, AMPLE))), "MACH_THREADS": "1"}


def serve(script, *flags, free=(), model=None):
    return Server(script.program, "serve", model or script.model, *flags, env=machine(script, *free))


def get(server, path):
    response = server.request("GET", path)
    assert response.status == 200, response.data
    return json.loads(response.data)


def serving(server):
    return get(server, "/v1/capabilities")["serving"]


def say_one(server):
    return server.post(COMPLETIONS, prompt="a", max_tokens=1)["choices"][0]["text"]


def test_requests_in_flight_are_told_to_ask_again_and_later_ones_wait(script):
    script.say("z", step_ms=5, **ON_CUE)
    with serve(script) as server, ThreadPoolExecutor() as pool:
        streams = [
            server.send(CHAT, messages=HELLO, stream=True),
            server.send(MESSAGES, messages=HELLO, max_tokens=30000, stream=True),
            server.send(RESPONSES, input="Hello", stream=True),
        ]
        for stream in streams:
            read_until(stream, b'"z"')
        response = server.request("POST", COMPLETIONS, FATAL)
        error = refusal(response, 503)
        assert (error["message"], error["code"]) == (ASK_AGAIN, "device_lost") and response.headers[
            "Retry-After"
        ]

        assert list(pool.map(say_one, [server] * 4)) == ["z"] * 4
        for stream in streams:
            with stream:
                read_until(stream, ASK_AGAIN.encode())
        server.wait_for(f"^warning: giving up Scripted for the next device: {CAUSE}$")
        assert get(server, "/v1/stats")["requests"] == 8


def test_the_server_tells_of_the_new_device_and_its_context(script):
    script.say("z", on_gpu=[LOSE])
    with serve(script, free=(AMPLE, SCANT)) as server:
        before = serving(server)
        refusal(server.request("POST", COMPLETIONS, ENDLESS), 503)
        server.wait_for("^device: cpu$")
        after = serving(server)
        context = after["context_length"]
        assert (before["device"], after["device"], after["loaded"]) == ("scripted", "cpu", True)
        server.wait_for(
            f"^warning: .* a context of only {context} tokens now, not {before['context_length']}$"
        )
        assert get(server, "/v1/models")["data"][0]["context_length"] == context
        assert get(server, "/health") == {"status": "ok"}
        listed = subprocess.run(
            [script.program, "ps", "--json"], env=script.env, capture_output=True, check=True
        )
        assert {"device": "cpu", "context": context, "state": "ready"}.items() <= json.loads(
            listed.stdout
        ).items()


def test_each_device_is_lost_once_and_the_last_ends_the_server(script):
    script.say("z", **ON_CUE)
    with serve(script, "--idle-unload", 0.1, free=(AMPLE,) * 3) as server:
        for device in "second", "cpu":
            refusal(server.request("POST", COMPLETIONS, FATAL), 503)
            assert say_one(server) == "z"
            since = len(server.log)
            assert say_one(server) == "z"
            server.wait_for("^unloaded the model", since)
            assert say_one(server) == "z" and serving(server)["device"] == device
        assert refusal(server.request("POST", COMPLETIONS, FATAL), 500)["message"] == CAUSE
        assert server.finish() == 1 and server.log[-1] == f"error: {CAUSE}"


def test_a_next_device_that_cannot_load_ends_the_server(script):
    script.say(LOSE)
    with serve(script, free=(AMPLE, 1000)) as server:
        refusal(server.request("POST", COMPLETIONS, ENDLESS), 503)
        assert server.finish() == 1
        assert server.log[-1].startswith(
            "error: Scripted was lost, and no other device takes the model: the model needs"
        )


def test_a_changed_file_is_no_reason_for_another_device(script, tmp_path):
    model = pack_with(tmp_path / "model", {})
    weights = next(model.rglob("*.safetensors"))
    weights.parent.chmod(0o755)
    weights.unlink()
    shutil.copyfile(PACK / weights.relative_to(model), weights)
    with serve(script, model=model) as server:
        os.utime(weights, (1, 1))
        assert server.finish() == 1 and weights.name in server.log[-1]
        assert not any("giving up" in line for line in server.log)


def test_a_client_that_does_not_read_holds_up_no_failover(script):
    script.say("z", **ON_CUE)
    with (
        serve(script, "--served-model-name", "m" * 4000) as server,
        server.send(COMPLETIONS, **ENDLESS, stream=True) as stuck,
    ):
        stuck.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
        counts = [-1, 0]
        while not counts[-1] or counts[-1] != counts[-2]:
            time.sleep(0.2)
            counts.append(get(server, "/v1/stats")["generated_tokens"])
        refusal(server.request("POST", COMPLETIONS, FATAL), 503)
        assert refusal(server.request("GET", "/health"), 503)["message"] == CAUSE
        assert not serving(server)["loaded"]
        assert say_one(server) == "z"
        tail = b""
        while ASK_AGAIN.encode() not in tail:
            tail = tail[-200:] + (stuck.recv(1 << 20) or pytest.fail("the stream ended without its error"))


def test_a_warm_up_that_outlives_its_request_ends_with_the_cause(script):
    script.say("z", step_ms=100, **ON_CUE)
    with serve(script) as server:
        warming = server.post("/v1/cache/warm_prefix", messages=[{"role": "user", "content": "\1" * 30000}])
        assert warming["state"] == "running"
        refusal(server.request("POST", COMPLETIONS, FATAL), 503)
        assert say_one(server) == "z"
        assert get(server, "/v1/cache/warm_prefix")["error"] == CAUSE


@pytest.mark.parametrize("through_server", [False, True])
@pytest.mark.parametrize(("begun", "status", "output"), [("", 0, "Yes.\n"), ("No", 1, "No\n")])
def test_mach_run_asks_again_unless_its_answer_has_begun(script, through_server, begun, status, output):
    script.say(END_THINK, "Yes.", END, on_gpu=[*encode("Hm."), END_THINK, *encode(begun), LOSE])

    def run():
        command = [script.program, "run", script.model, "Well?", "--target-only"]
        return subprocess.run(
            command, env=machine(script), input="", capture_output=True, text=True, timeout=PATIENCE
        )

    if through_server:
        with serve(script, "--target-only"):
            result = run()
    else:
        result = run()
    assert (result.returncode, result.stdout) == (status, output)
    assert re.search(f"error: {ASK_AGAIN}" if status else "warning: .* for the next device", result.stderr)
