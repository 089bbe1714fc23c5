"""Two servers behind the HAProxy configuration that Mach ships."""

import http.client
import json
import shutil
import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest
from serving import CHAT, COMPLETIONS, MESSAGES, PACK, PATIENCE, RESPONSES, Script, Server, environment
from supervising import until

pytestmark = [pytest.mark.heavy, pytest.mark.skipif(not shutil.which("haproxy"), reason="needs HAProxy")]

CONFIGURATION = Path(__file__).resolve().parents[2] / "packaging/haproxy.cfg"
SYSTEM = {"role": "system", "content": "Be brief."}

# How each kind of client sends its turns so far: a route, a body and headers.
CLIENTS = [
    lambda turns: (CHAT, {"messages": turns}, {}),
    lambda turns: (CHAT, {"messages": [SYSTEM, *turns]}, {}),
    lambda turns: (
        MESSAGES,
        {"messages": [t | {"content": [{"type": "text", "text": t["content"]}]} for t in turns]},
        {},
    ),
    lambda turns: (RESPONSES, {"input": turns if len(turns) > 1 else turns[0]["content"]}, {}),
    lambda turns: (COMPLETIONS, {"prompt": "\n".join(turn["content"] for turn in turns)}, {}),
    lambda turns: (
        MESSAGES,
        {"messages": turns[-1:]},
        {"X-Claude-Code-Session-Id": turns[0]["content"][:20]},
    ),
]


@pytest.fixture
def replicas(build):
    command = build / "mach-serve", PACK, "--threads=1", "--served-model-name"
    with Server(*command, "a") as a, Server(*command, "b") as b:
        yield a, b


@contextmanager
def balancing(a, b):
    """HAProxy's port."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        addresses = {"MACH_REPLICA_A": f"127.0.0.1:{a.port}", "MACH_REPLICA_B": f"127.0.0.1:{b.port}"}
        variables = environment(MACH_LISTEN=f"fd@{listener.fileno()}", **addresses)
        command = ["haproxy", "-db", "-f", CONFIGURATION]
        with subprocess.Popen(command, env=variables, pass_fds=[listener.fileno()]) as haproxy:
            try:
                yield listener.getsockname()[1]
            finally:
                haproxy.terminate()


@pytest.fixture
def port(replicas):
    with balancing(*replicas) as number:
        yield number


def ask(port, client, name, length):
    """The reply to a conversation's turn number `length`."""
    turns = [{"role": "user", "content": f"{name} " + "and so on " * 40}]
    turns += [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "Go on."}] * length
    path, body, headers = client(turns)
    body |= {"max_output_tokens" if path == RESPONSES else "max_tokens": 4, "temperature": 0}
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE)
    connection.request("POST", path, json.dumps(body), headers)
    response = connection.getresponse()
    reply = response.read()
    connection.close()
    assert response.status == 200, reply
    return json.loads(reply)


@pytest.mark.parametrize("client", CLIENTS)
def test_conversations_spread_and_each_stays(port, client):
    homes = [[ask(port, client, name, length)["model"] for length in range(3)] for name in range(8)]
    assert {tuple(each) for each in homes} == {("a",) * 3, ("b",) * 3}


def test_a_killed_replica_loses_no_request(replicas, port):
    first = [ask(port, CLIENTS[0], name, 0) for name in range(8)]
    second = [ask(port, CLIENTS[0], name, 1) for name in range(8)]
    for before, after in zip(first, second, strict=True):
        assert (
            after["usage"]["prompt_tokens_details"]["cached_tokens"] > 0.9 * before["usage"]["prompt_tokens"]
        )
    assert "a" in {reply["model"] for reply in second}

    replicas[0].process.kill()
    replicas[0].finish()
    for name, before in enumerate(second):
        after = ask(port, CLIENTS[0], name, 1)
        assert (after["model"], after["choices"]) == ("b", before["choices"])


def test_hanging_up_cancels_a_reply_that_has_not_begun(build, tmp_path):
    script = Script(build, tmp_path)
    script.say("a", step_ms=50, record=str(record := tmp_path / "record"))
    with script.serve() as server, balancing(server, server) as port:
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE)
        connection.request("POST", COMPLETIONS, json.dumps({"prompt": "a", "max_tokens": 10000}))
        until(record.exists)
        connection.close()
        server.wait_for("cancelled")
