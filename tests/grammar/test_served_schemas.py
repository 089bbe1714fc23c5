"""Random weights at a high temperature, through the server: whatever finishes passes `jsonschema`."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from grammar_driver import Driver
from random_schemas import enforceable, is_valid
from serving import CHAT, HELLO, Script, Server, encode

# Left alone, random weights would seldom close a string.
CLOSERS = {str(encode(text)[0]): bias for text, bias in [('"', 10), ("}", 10), ("]", 10), (",", 9)]}


def ask(server, number, schema, form):
    """The value, or None if the reply ran to its limit."""
    named = {"name": "f", "strict": True}
    if form == "answer":
        request = {"response_format": {"type": "json_schema", "json_schema": named | {"schema": schema}}}
    else:
        function = {"type": "function", "function": named | {"parameters": schema}}
        request = {"tools": [function], "tool_choice": function}
    sampling = {"temperature": 2, "top_k": 0, "top_p": 1, "seed": number, "logit_bias": CLOSERS}
    reply = server.post(CHAT, messages=HELLO, enable_thinking=False, max_tokens=200, **sampling, **request)
    choice = reply["choices"][0]
    if choice["finish_reason"] == "length":
        return None
    message = choice["message"]
    return json.loads(
        message["content"] if form == "answer" else message["tool_calls"][0]["function"]["arguments"]
    )


@pytest.mark.parametrize(
    ("form", "count"),
    [
        ("answer", 30),
        *[pytest.param(form, 200, marks=pytest.mark.heavy) for form in ("answer", "json", "xml")],
    ],
)
def test_every_finished_output_is_valid(build, tmp_path, form, count):
    schemas = enforceable(Driver(build), count)
    models = Script(build, tmp_path)
    model = models.model if form == "xml" else models.json_model
    flags = ["--device", "cpu", "--threads", 1, "--context", 4096]
    with Server(build / "mach-serve", model, *flags) as server, ThreadPoolExecutor(8) as pool:
        values = list(pool.map(lambda case: ask(server, *case, form), enumerate(schemas)))
    finished = [(schema, value) for schema, value in zip(schemas, values, strict=True) if value is not None]
    print(f"{len(finished)} of {len(schemas)} finished")
    assert [case for case in finished if not is_valid(*case)] == []
    assert len(finished) >= count * (0.4 if form == "xml" else 0.7)  # chance never closes a bare string
