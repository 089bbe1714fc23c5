"""Packs that an earlier `mach convert` wrote keep their meaning."""

import json

import pytest

from server.serving import COMPLETIONS, FIXTURES, Server


def test_the_first_converters_pack_gives_the_scores_that_it_gave(build):
    expected = json.loads((FIXTURES / "first-converter-pack/scores.json").read_text())
    flags = "--device", "reference", "--context", "128"
    with Server(build / "mach-serve", FIXTURES / "first-converter-pack", *flags) as server:
        reply = server.post(COMPLETIONS, prompt=expected["tokens"], max_tokens=0, echo=True, logprobs=0)
    scores = reply["choices"][0]["logprobs"]["token_logprobs"][1:]
    assert scores == pytest.approx(expected["next_token_logprobs"], abs=1e-3)
