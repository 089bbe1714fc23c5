"""A server that stays up: finding and stopping it, unloading when idle, its defaults, and what it shows."""

import json
import shutil
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import psutil
import pytest
from serving import (
    CHAT,
    END,
    END_THINK,
    HELLO,
    MESSAGES,
    PACK,
    PATIENCE,
    RESPONSES,
    Server,
    decode,
    encode,
    environment,
    pack_with,
    refusal,
)

LONG = [{"role": "user", "content": "~" * 1500}]


@pytest.fixture
def env(tmp_path):
    return environment(XDG_CACHE_HOME=str(tmp_path / "cache"), MACH_DEVICE="cpu", MACH_THREADS="1")


@pytest.fixture
def mach(build, env):
    def run(*arguments):
        command = [build / "mach", *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, env=env, timeout=PATIENCE)

    return run


def get(server, path):
    response = server.request("GET", path)
    assert response.status == 200, response.data
    return json.loads(response.data)


def test_ps_and_stop(build, env, mach):
    assert mach("ps").stdout == "" and mach("stop").returncode == 1
    with (
        Server(build / "mach-serve", PACK, "--context=2k", "--api-key=secret", env=env) as first,
        Server(build / "mach-serve", PACK, "--context=1k", "--served-model-name=b", env=env) as second,
        Server(build / "mach-serve", PACK, env=env) as killed,
    ):
        killed.process.kill()
        killed.finish()
        assert sorted(line.split() for line in mach("ps").stdout.splitlines()[1:]) == sorted(
            [str(each.port), each.model, "cpu", context, "ready", str(each.process.pid)]
            for each, context in ((first, "2048"), (second, "1024"))
        )
        clash = mach("serve", PACK, "--port", first.port).stderr
        assert "by Mach, which serves tiny-pack" in clash and f"mach stop --port {first.port}" in clash
        with mock.patch.dict(env, XDG_CACHE_HOME=env["XDG_CACHE_HOME"] + "-of-another"):
            assert "by Mach, run by another" in mach("serve", PACK, "--port", second.port).stderr
        assert "--port" in mach("stop").stderr and mach("stop", "--port", killed.port).returncode == 1

        assert mach("stop", "--port", first.port).stdout == f"stopped tiny-pack on port {first.port}\n"
        socket.create_server(("127.0.0.1", first.port)).close()
        assert first.finish() == 0
        assert json.loads(mach("ps", "--json").stdout)["port"] == second.port
        second.process.send_signal(signal.SIGSTOP)
        assert mach("stop", "b").returncode == 0 and second.finish() == 0
    assert mach("ps").stdout == ""


def test_stop_takes_a_repository_but_not_another_folders_name(build, env, mach, tmp_path, monkeypatch):
    commit = "a" * 40
    env["HF_HUB_CACHE"] = str(tmp_path / "hub")
    shutil.copytree(PACK, tmp_path / "hub/models--owner--model/snapshots" / commit)
    monkeypatch.chdir(PACK.parent)
    with (
        Server(
            build / "mach-serve", f"owner/model@{commit}", "--local-only", "--served-model-name=b", env=env
        ) as hubs,
        Server(build / "mach-serve", "./tiny-pack", env=env),
    ):
        (tmp_path / "tiny-pack").mkdir()
        monkeypatch.chdir(tmp_path)
        for name in "./tiny-pack", "owner/mod":
            assert "no such server" in mach("stop", name).stderr
        assert mach("stop", "owner/model").returncode == 0 and hubs.finish() == 0


def test_after_an_idle_unload_the_bits_are_the_same_and_the_cache_is_warm(build, env, mach):
    body = {"messages": LONG, "seed": 1, "max_tokens": 8, "logprobs": True}
    with Server(build / "mach-serve", PACK, "--idle-unload", 0.3, env=env) as server:
        before, capabilities = server.post(CHAT, **body), get(server, "/v1/capabilities")
        server.wait_for(r"^POST")
        since = max(i for i, line in enumerate(server.log) if line.startswith("POST"))
        server.wait_for("^unloaded the model", since)
        if psutil.LINUX:
            assert not [
                each for each in psutil.Process(server.process.pid).memory_maps() if "tiny-pack" in each.path
            ]

        capabilities["serving"]["loaded"] = False
        assert get(server, "/health") and get(server, "/v1/models")
        assert get(server, "/v1/capabilities") == capabilities
        stats = get(server, "/v1/stats")
        assert (stats["requests"], stats["memory"]["weights_bytes"]) == (1, 0)
        assert json.loads(mach("ps", "--json").stdout)["state"] == "unloaded", "none of those loaded it"

        with ThreadPoolExecutor() as pool:
            for after in pool.map(lambda _: server.post(CHAT, **body), range(3)):
                assert after["choices"] == before["choices"]
                assert after["usage"]["prompt_tokens_details"]["cached_tokens"] > 1500
        assert get(server, "/v1/stats")["requests"] == 4


def test_a_reply_in_progress_is_not_idle(script):
    script.say(END_THINK, "z", step_ms=50)
    with script.serve("--idle-unload", 0.1, "--target-only", "--no-prefix-cache") as server:
        assert (
            server.post(CHAT, messages=HELLO, max_tokens=12)["choices"][0]["message"]["content"] == "z" * 11
        )


def test_a_load_that_fails_costs_only_its_request(build, env, tmp_path):
    model = pack_with(tmp_path / "model", {})
    with Server(build / "mach-serve", model, "--idle-unload", 0.1, env=env) as server:
        server.wait_for("^unloaded the model")
        model.rename(tmp_path / "away")
        assert "loaded again" in refusal(server.request("POST", CHAT, {"messages": HELLO}), 503)["message"]
        (tmp_path / "away").rename(model)
        server.post(CHAT, messages=HELLO, max_tokens=1)


def test_sampling_defaults_yield_to_a_request(build, env):
    def tokens(server, **body):
        body |= {"messages": HELLO, "seed": 3, "max_tokens": 12, "return_token_ids": True}
        return server.post(CHAT, **body)["choices"][0]["token_ids"]

    ours, neutral = {"temperature": 0.5, "top_k": 3, "top_p": 0.7}, {"temperature": 2, "top_k": 0, "top_p": 1}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in ours.items()]
    with (
        Server(build / "mach-serve", PACK, *flags, env=env) as server,
        Server(build / "mach-serve", PACK, env=env) as plain,
    ):
        assert tokens(server) == tokens(plain, **ours) != tokens(plain)
        for name in ours:
            others = {key: value for key, value in neutral.items() if key != name}
            assert tokens(server, **others) == tokens(plain, **others, **{name: ours[name]})
        assert tokens(server, **neutral) == tokens(plain, **neutral)


@pytest.mark.parametrize("default", ["on", "off"])
def test_the_default_for_thinking_holds_in_each_dialect(script, default):
    def thinks(path, **body):
        return script.prompt(server, path, **body).endswith("<think>\n")

    with script.serve("--thinking", default, "--no-prefix-cache") as server:
        for path, body in (
            (CHAT, {"messages": HELLO}),
            (MESSAGES, {"messages": HELLO}),
            (RESPONSES, {"input": "a"}),
        ):
            assert thinks(path, **body) == (default == "on")
            assert thinks(path, **body, enable_thinking=default == "off") == (default == "off")


def test_a_template_from_a_file(script, mach, tmp_path):
    file = tmp_path / "my template.jinja"
    file.write_text("{% for m in messages %}[{{ m.content }}]{% endfor %}\r\né", encoding="utf-16")
    with script.serve("--chat-template", file) as server:
        assert script.prompt(server, CHAT, messages=HELLO) == "[Hello]é"
    for text, words in [
        ("{% for %}", "line 1"),
        ("chatml", "no Jinja"),
        ("", "no Jinja"),
        ("{{" * 2**19 + " ", "longer than 1 MiB"),
        ('{"eos_token": "{{"}', "no Jinja"),
        ("User: {{ prompt }}", "leaves out what the user says"),
    ]:
        file.write_text(text)
        result = mach("serve", PACK, "--port=0", "--chat-template", file)
        assert result.returncode == 1 and words in result.stderr


def test_templates_from_a_file_of_settings(script, tmp_path):
    source = "{{ messages[-1].content | capitalize }}"
    named = [{"name": "tool_use", "template": "tools " + source}, {"name": "default", "template": source}]
    (tmp_path / "tokenizer_config.json").write_text(
        json.dumps({"chat_template": named, "notes": " " * 2**20})
    )
    with script.serve("--chat-template", tmp_path / "tokenizer_config.json") as server:
        assert script.prompt(server, CHAT, messages=HELLO) == "Hello"
        tools = [{"type": "function", "function": {"name": "read"}}]
        assert script.prompt(server, CHAT, messages=HELLO, tools=tools).startswith("tools ")


def test_a_long_prefill_shows_its_progress(script):
    script.say(END, step_ms=450)
    with script.serve("--target-only") as server:
        chunks = server.stream(CHAT, messages=[{"role": "user", "content": "~" * 3000}], max_tokens=1)
        reports = [chunk["x_prefill_progress"] for chunk in chunks if "x_prefill_progress" in chunk]
        done, (total,) = [each["done"] for each in reports], {each["total"] for each in reports}
        assert done == sorted(set(done)) and done[-1] == total and len(done) > 3
        assert all(chunk["choices"] for chunk in chunks)
        server.wait_for(rf"prefill at \d+ of {total} tokens")


def test_the_log_of_prompts_and_tokenize_show_what_the_model_got(script, tmp_path):
    script.say("Hm.", END_THINK, "Yes.", END)
    body = {"messages": HELLO, "tools": [{"type": "function", "function": {"name": "look"}}]}
    with script.serve("--log-prompts", tmp_path / "log") as server:
        shown = server.post("/tokenize", **body)
        assert not any((tmp_path / "log").iterdir())
        reply = server.post(CHAT, **body, n=2, return_token_ids=True)
    assert shown["tokens"] == reply["prompt_token_ids"] and shown["count"] == reply["usage"]["prompt_tokens"]
    assert shown["prompt"] == decode(shown["tokens"])
    files = sorted((tmp_path / "log").iterdir())
    said = [decode(choice["token_ids"]) for choice in reply["choices"]]
    assert [each.read_text() for each in files] == [shown["prompt"], *said]
    assert said[0] == "Hm.</think>Yes.<|im_end|>"
    assert all(reply["id"].split("-")[1] in each.name and each.stat().st_mode & 0o077 == 0 for each in files)


def test_tokenize_speaks_to_both_kinds_of_client(tiny):
    text = "é <|im_end|>"
    assert (
        tiny.post("/tokenize", content=text)["tokens"]
        == tiny.post("/tokenize", prompt=text)["tokens"]
        == encode(text)
    )
    assert tiny.post("/tokenize", content="a", with_pieces=True)["tokens"] == [
        {"id": encode("a")[0], "piece": "a"}
    ]
    assert tiny.post("/tokenize", prompt="a", return_token_strs=True)["token_strs"] == ["a"]
    assert tiny.post("/tokenize", prompt="")["count"] == 0
    assert tiny.post("/detokenize", tokens=encode(text)) == {"prompt": text, "content": text}
    assert refusal(tiny.request("POST", "/tokenize", {}))["param"] == "prompt"
    assert refusal(tiny.request("POST", "/detokenize", {"tokens": [10**6]}))["param"] == "tokens[0]"
