"""The official JavaScript SDKs assemble a stream of reasoning, text and calls to the whole reply."""

import json
import subprocess

import pytest
from dialects import without, xml_call
from serving import END, END_THINK, PATIENCE

pytestmark = pytest.mark.heavy

# OpenAI's SDK keeps only the last delta of a field that it does not know, such as reasoning_content.
IGNORED = {"id", "call_id", "parsed", "parsed_arguments", "refusal", "reasoning_content"}


def test_streams_add_up_in_every_dialect(script, scripted, javascript):
    calls = xml_call("read", path="é") + "\n" + xml_call("read", path="b")
    script.say("Hm.\n", END_THINK, "\n\nLooking.\n\n", calls, END)
    command = ["node", "calls.js", scripted.url.removesuffix("/v1")]
    seen = json.loads(subprocess.check_output(command, cwd=javascript, timeout=PATIENCE))
    for dialect, member in ("chat", "choices"), ("responses", "output"), ("messages", "content"):
        whole, streamed = (without(reply[member], IGNORED) for reply in seen[dialect])
        assert streamed == whole
        assert json.dumps(whole).count('"name": "read"') == 2 and "Looking." in json.dumps(whole)
    assert seen["messages"][0]["usage"] == seen["messages"][1]["usage"]
