"""The official clients get a sensible answer from a real model, which the server downloads."""

import json
import subprocess

import pytest
from dialects import messages, tool, user
from serving import Server

pytestmark = pytest.mark.heavy

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "What is the capital of France?"


@pytest.fixture(scope="module")
def real(build):
    with Server(build / "mach-serve", MODEL, "--context", "1024", patience=600) as server:
        yield server


def test_the_python_client(real):
    assert real.model == MODEL
    request = {"model": MODEL, "messages": [{"role": "user", "content": QUESTION}], "temperature": 0}
    request["max_tokens"] = 64
    chunks = list(real.client.chat.completions.create(**request, stream=True))
    text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert "Paris" in text and "<|" not in text
    assert len(chunks) > 4 and chunks[-1].choices[0].finish_reason == "stop"
    assert real.client.chat.completions.create(**request).choices[0].message.content == text


def test_a_forced_call(real):
    schema = {"properties": {"city": {"type": "string", "maxLength": 20}}, "required": ["city"]}
    question = [user("What is the weather in Paris?")]
    reply = messages.ask(
        real, question, tools=[tool("weather", **schema)], choice="weather", extra={"temperature": 0}
    )
    assert reply.calls == [("weather", {"city": "Paris"})]


def test_the_javascript_client(real, javascript):
    seen = json.loads(
        subprocess.check_output(["node", "ask.js", real.url, QUESTION], cwd=javascript, timeout=600)
    )
    text = "".join(seen["deltas"])
    assert "Paris" in text and len(seen["deltas"]) > 2
    for reply in seen["streamed"], seen["whole"]:
        choice = reply["choices"][0]
        assert (reply["model"], choice["message"]["content"], choice["finish_reason"]) == (
            MODEL,
            text,
            "stop",
        )
    assert seen["streamed"]["usage"] == seen["whole"]["usage"]
    assert seen["refusal"] == {"status": 400, "param": "top_p"}
