"""Numbers over HTTP: the tiny pack's expected values, sampling, and the shapes of replies."""

import json
import math
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate

import numpy as np
import pytest
from safetensors.numpy import load_file
from serving import CHAT, COMPLETIONS, FIXTURES, HELLO, decode, encode, join_chunks

GREEDY = json.loads((FIXTURES / "expected/greedy.json").read_text())


def sample(server, **fields):
    """The token ids of each choice."""
    body = {"prompt": "Once", "max_tokens": 8, "ignore_eos": True, "return_token_ids": True} | fields
    return [choice["token_ids"] for choice in server.post(COMPLETIONS, **body)["choices"]]


def test_greedy_tokens_are_the_expected_ones(tiny):
    prompts = [case["prompt"] for case in GREEDY]
    reply = tiny.client.completions.create(
        model="anything",
        prompt=prompts,
        max_tokens=32,
        temperature=0,
        extra_body={"return_token_ids": True, "ignore_eos": True},
    )
    assert [choice.token_ids for choice in reply.choices] == [case["greedy"] for case in GREEDY]
    assert [choice.prompt_token_ids for choice in reply.choices] == prompts
    assert [(choice.index, choice.finish_reason) for choice in reply.choices] == [
        (i, "length") for i in range(4)
    ]
    assert reply.choices[0].text == decode(GREEDY[0]["greedy"])
    assert (reply.model, reply.object) == ("tiny-pack", "text_completion")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (sum(map(len, prompts)), 128)
    assert reply.usage.total_tokens == reply.usage.prompt_tokens + 128
    assert reply.usage.prompt_tokens_details.cached_tokens == 0


def test_echo_scores_the_prompt(tiny):
    expected = load_file(FIXTURES / "expected/text.safetensors")
    reply = tiny.client.completions.create(
        model="", prompt=expected["tokens"].tolist(), max_tokens=0, echo=True, logprobs=1
    )
    scores = reply.choices[0].logprobs
    assert (scores.token_logprobs[0], scores.top_logprobs[0]) == (None, None)
    np.testing.assert_allclose(scores.token_logprobs[1:], expected["next_token_logprobs"], atol=1e-4)
    for token, logprob, top in list(
        zip(scores.tokens, scores.token_logprobs, scores.top_logprobs, strict=True)
    )[1:]:
        assert top[token] == logprob and len(top) <= 2
        assert float(f"{np.float32(logprob):.9g}") == logprob
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (0, "length")
    assert reply.choices[0].text == decode(expected["tokens"].tolist())


def test_scoring_a_reply_gives_the_logprobs_that_came_with_it(tiny):
    fields = {"logprobs": 3, "ignore_eos": True, "return_token_ids": True}
    made = tiny.post(COMPLETIONS, prompt=[5, 6], max_tokens=6, temperature=1.7, presence_penalty=1, **fields)
    made = made["choices"][0]
    scored = tiny.post(COMPLETIONS, prompt=[5, 6, *made["token_ids"]], max_tokens=0, echo=True, **fields)
    for column in "tokens", "token_logprobs", "top_logprobs":
        assert scored["choices"][0]["logprobs"][column][2:] == made["logprobs"][column]


def test_offsets_count_characters(tiny):
    choice = tiny.post(COMPLETIONS, prompt="a😀b<|im_end|>c", max_tokens=0, echo=True, logprobs=0)["choices"][
        0
    ]
    offsets = dict(zip(choice["logprobs"]["tokens"], choice["logprobs"]["text_offset"], strict=True))
    assert choice["text"] == "a😀b<|im_end|>c"
    assert [offsets[token] for token in ("a", "bytes:\\x80", "b", "<|im_end|>", "c")] == [0, 1, 2, 3, 13]


def test_prompts_of_one_token_and_default_length(tiny):
    scores = tiny.post(COMPLETIONS, prompt=[64], max_tokens=0, echo=True, logprobs=0)["choices"][0][
        "logprobs"
    ]
    assert (scores["tokens"], scores["token_logprobs"]) == (["a"], [None])
    assert tiny.post(COMPLETIONS, prompt="a", ignore_eos=True)["usage"]["completion_tokens"] == 16
    assert tiny.post(COMPLETIONS, prompt="a", max_tokens=0)["choices"][0]["text"] == ""


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {"messages": HELLO}),
        (CHAT, {"messages": HELLO, "n": 3, "logprobs": True, "top_logprobs": 2, "stop": ["e", "t "]}),
        (
            COMPLETIONS,
            {"prompt": ["é", "two"], "n": 2, "echo": True, "logprobs": 2, "return_token_ids": True},
        ),
        (COMPLETIONS, {"prompt": "Once", "stop": "in", "top_k": 0, "temperature": 3}),
    ],
)
def test_streamed_equals_whole(tiny, path, fields):
    fields = fields | {"seed": 11, "max_tokens": 12}
    whole = tiny.post(path, **fields)
    *chunks, last = tiny.stream(path, **fields, stream_options={"include_usage": True})
    assert join_chunks(chunks) == whole["choices"]
    assert (last["choices"], last["usage"]) == ([], whole["usage"])
    assert {(chunk["id"], chunk["usage"]) for chunk in chunks} == {(last["id"], None)}
    assert last["id"] != whole["id"]


def test_the_official_client_assembles_a_stream(tiny):
    fields = {"model": "", "messages": HELLO, "seed": 3, "n": 2, "max_completion_tokens": 8, "logprobs": True}
    whole = tiny.client.chat.completions.create(**fields)
    with tiny.client.chat.completions.stream(**fields) as stream:
        assert all(event.chunk.usage is None for event in stream if event.type == "chunk")
        streamed = stream.current_completion_snapshot
    for a, b in zip(whole.choices, streamed.choices, strict=True):
        assert (a.message.role, a.message.content) == (b.message.role, b.message.content)
        assert (a.finish_reason, a.logprobs.content) == (b.finish_reason, b.logprobs.content)
        shown = [bytes(entry.bytes) for entry in a.logprobs.content if not entry.token.startswith("<|")]
        assert b"".join(shown).decode(errors="replace") == a.message.content


def test_seeds(tiny):
    seeds = [0, 1, -2, 2**60, 2**60 + 1, 2**63 + 5]
    replies = [tuple(sample(tiny, seed=seed)[0]) for seed in seeds]
    assert len(set(replies)) == len(seeds)
    three = sample(tiny, seed=1, n=3)
    assert tuple(three[0]) == replies[1] and len(set(map(tuple, three))) == 3
    assert sample(tiny) != sample(tiny)
    assert sample(tiny, seed=-1) != sample(tiny, seed=-1)


def test_sampling_defaults_are_the_models(tiny):
    assert sample(tiny, seed=5) == sample(tiny, seed=5, temperature=1, top_k=20, top_p=0.95)
    assert sample(tiny, seed=5) != sample(tiny, seed=5, top_k=-1, top_p=1)


def test_each_filter_can_leave_only_the_best_token(tiny):
    greedy = sample(tiny, temperature=0)
    for narrow in {"top_k": 1}, {"top_p": 0}, {"top_p": 1e-6}, {"min_p": 1}:
        assert sample(tiny, **narrow) == greedy


def test_bias_and_penalties(tiny):
    assert sample(tiny, logit_bias={"70": 100}) == [[70] * 8]
    first = sample(tiny, temperature=0)[0][0]
    assert sample(tiny, temperature=0, logit_bias={str(first): -100})[0][0] != first

    eight = {"temperature": 0, "logit_bias": {str(token): 100 for token in range(70, 78)}}

    def distinct(**penalty):
        return len(set(sample(tiny, **eight, **penalty)[0]))

    plain = distinct()
    assert distinct(presence_penalty=-2) < plain and distinct(frequency_penalty=-2) < plain
    assert distinct(repetition_penalty=0.01) < plain <= distinct(frequency_penalty=2)


def test_an_end_token_stops_unless_ignored(tiny):
    ending = {"prompt": "a", "max_tokens": 3, "logit_bias": {"750": 100}, "return_token_ids": True}
    for ignore, expected in (False, ("stop", [750], "")), (True, ("length", [750] * 3, "")):
        choice = tiny.post(COMPLETIONS, **ending, ignore_eos=ignore)["choices"][0]
        assert (choice["finish_reason"], choice["token_ids"], choice["text"]) == expected


def test_chat_logprobs_are_those_of_the_same_prompt(tiny):
    fields = {"max_tokens": 1, "temperature": 0, "return_token_ids": True}
    chat = tiny.post(CHAT, messages=HELLO, logprobs=True, top_logprobs=20, **fields)
    assert chat["prompt_token_ids"] == encode("<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n")
    text = tiny.post(COMPLETIONS, prompt=chat["prompt_token_ids"], logprobs=20, **fields)
    top = chat["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
    assert {entry["token"]: entry["logprob"] for entry in top} == text["choices"][0]["logprobs"][
        "top_logprobs"
    ][0]
    assert len(top) == 20 and max(accumulate(math.exp(entry["logprob"]) for entry in top)) < 1


def test_concurrent_equals_alone(tiny):
    def ask(i):
        return tiny.post(COMPLETIONS, prompt=[i + 1] * (1 + 3 * i), seed=i, max_tokens=6, logprobs=1)[
            "choices"
        ]

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ask, range(8))) == [ask(i) for i in range(8)]
