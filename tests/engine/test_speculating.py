"""Speculation as a user meets it: the same replies, the ways to name a draft, and drafts that are bad."""

import json
import shutil
import subprocess
import sys

import pytest

from hub.mock_hub import MODEL, MockHub, User, read_folder
from server.serving import (
    CHAT,
    COMPLETIONS,
    FIXTURES,
    HELLO,
    HERE,
    PACK,
    Server,
    encode,
    environment,
    pack_with,
)
from support import Tensor, edit_tensors

DRAFT, DRAFT2 = FIXTURES / "tiny-draft", FIXTURES / "tiny-draft2"
EXAMPLE = json.loads((FIXTURES / "expected" / "greedy.json").read_text())[0]
KNOWN_TEXT = {"prompt": EXAMPLE["prompt"], "max_tokens": 32, "temperature": 0, "logprobs": 2}
PUBLISHED = {
    "SyzygyResearch/Mach-1-Additive-35B": PACK,
    "z-lab/Qwen3.6-35B-A3B-DFlash": DRAFT,
    "incoai/Qwen3.6-35B-A3B-DFlash2": DRAFT2,
}


def serve(build, *flags, model=PACK, **variables):
    command = [build / "mach-serve", model, "--device", "cpu", "--threads", "1", "--context", "1024", *flags]
    return Server(*command, env=environment(**{"HF_HUB_OFFLINE": "1"} | variables))


def get(server, path):
    return json.loads(server.request("GET", path).data)


def speculation(server):
    return get(server, "/v1/capabilities")["serving"]["speculation"]


def warnings(server):
    return [line for line in server.log if line.startswith("warning: ")]


def accepted(server, proposer):
    server.post(COMPLETIONS, prompt=[1], max_tokens=1)  # the figures of the steps before it are then out
    return get(server, "/v1/stats")["speculation"][proposer]["accepted"]


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    template = (HERE / "thinking_template.jinja").read_text()
    return pack_with(tmp_path_factory.mktemp("packs") / "thinker", {"chat_template.jinja": template})


@pytest.fixture(scope="module")
def plain(build, thinker):
    with serve(build, "--target-only", "--draft-dir", DRAFT, model=thinker) as server:
        yield server


@pytest.fixture(scope="module")
def speculating(build, thinker):
    with serve(build, "--draft-block", "16", model=thinker) as server:
        yield server


def favouring(text):
    """Random weights repeat themselves only when they have few tokens to choose from."""
    return {str(encode(letter)[0]): 100 - 3 * rank for rank, letter in enumerate(text)}


NO_THOUGHT = {"chat_template_kwargs": {"enable_thinking": False}}
SCHEMA = {
    "type": "object",
    "properties": {"z": {"const": "~^~^~^~^~^~^"}, "q": {"type": "string", "maxLength": 30}},
    "required": ["z", "q"],
    "additionalProperties": False,
}
FORMAT = {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}}


@pytest.mark.parametrize(
    ("proposer", "fields"),
    [
        ("lookup", NO_THOUGHT | {"temperature": 0}),
        ("lookup", NO_THOUGHT | {"n": 3, "frequency_penalty": 0.1, "repetition_penalty": 1.1}),
        ("lookup", NO_THOUGHT | {"logit_bias": favouring("a"), "stop": ["a" * 11]}),
        ("lookup", {"logit_bias": favouring("a"), "thinking_budget": 13}),
        ("grammar", FORMAT | {"thinking_budget": 9, "n": 2}),
    ],
    ids=["greedy", "penalties", "stop", "budget", "schema"],
)
def test_the_rules_of_a_reply_act_inside_a_block(plain, speculating, proposer, fields):
    request = {"messages": HELLO, "max_tokens": 48, "seed": 1, "logprobs": True, "top_logprobs": 2}
    request |= {"logit_bias": favouring("ab"), "return_token_ids": True} | fields
    before = accepted(speculating, proposer)
    assert speculating.post(CHAT, **request)["choices"] == plain.post(CHAT, **request)["choices"]
    assert accepted(speculating, proposer) > before


def test_a_forced_call_follows_reasoning_that_ends_at_any_place_in_a_block(plain, speculating):
    function = {
        "type": "function",
        "function": {"name": "f", "parameters": {"type": "object", "properties": {}}},
    }
    request = {"messages": HELLO, "tools": [function], "tool_choice": function, "temperature": 0}
    request |= {"logit_bias": favouring("a"), "logprobs": True, "max_tokens": 80}
    before = accepted(speculating, "lookup")
    for budget in range(4, 4 + 16):
        got, expected = (
            server.post(CHAT, **request, thinking_budget=budget)["choices"][0]
            for server in (speculating, plain)
        )
        assert (got["finish_reason"], got["logprobs"]) == ("tool_calls", expected["logprobs"])
    assert accepted(speculating, "lookup") > before


def test_target_only_turns_every_proposer_off(plain):
    plain.post(COMPLETIONS, prompt="a" * 40, max_tokens=20, logit_bias=favouring("a"))
    assert speculation(plain) == {"draft": False, "lookup": False, "grammar": False, "block": None}
    assert get(plain, "/v1/stats")["specdec_drafted"] == 0
    plain.wait_for("^decode path: .*; no speculation$")


@pytest.mark.parametrize(("draft", "kind"), [(DRAFT, "DFlash"), (DRAFT2, "DFlash 2")])
def test_a_draft_is_shown_and_its_context_comes_back_from_disk(build, plain, tmp_path, draft, kind):
    request = KNOWN_TEXT | {"prompt": EXAMPLE["prompt"] + EXAMPLE["greedy"][:25]}  # more than a page
    flags = ["--draft-dir", draft, "--draft-block", "16", "--disk-kv-dir", tmp_path / "cache"]
    seen = []
    for _ in range(2):
        with serve(build, *flags) as server:
            reply = server.post(COMPLETIONS, **request)
            assert reply["choices"] == plain.post(COMPLETIONS, **request)["choices"]
            seen.append((reply["usage"]["prompt_tokens_details"]["cached_tokens"], accepted(server, "draft")))
            assert speculation(server) == {"draft": True, "lookup": True, "grammar": True, "block": 16}
            server.wait_for(rf"^decode path: .*a {kind} draft \(2 layers, .* in blocks of 16$")
            stats, metrics = get(server, "/v1/stats"), server.request("GET", "/metrics").data.decode()
    assert seen == [(0, seen[0][1]), (len(request["prompt"]) - 1, seen[0][1])]
    assert seen[0][1] > 0
    assert stats["specdec_drafted"] == stats["speculation"]["draft"]["drafted"] > 0
    assert f"\nmach_specdec_drafted_total {stats['specdec_drafted']}\n" in metrics

    # Another draft of the same shape, or another precision, would make other keys and values.
    other = shutil.copytree(draft, tmp_path / "other", copy_function=shutil.copyfile)
    weights = other / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-2] + b"\0\0")
    for change in ["--draft-dir", other], ["--draft-quant", "w8"]:
        with serve(build, *flags, *change) as server:
            assert server.post(COMPLETIONS, **request)["usage"]["prompt_tokens_details"]["cached_tokens"] == 0


def changed_draft(folder, cut=None, draft=DRAFT, **settings):
    folder.mkdir()
    (folder / "config.json").write_text(
        json.dumps(json.loads((draft / "config.json").read_text()) | settings)
    )
    (folder / "model.safetensors").write_bytes((draft / "model.safetensors").read_bytes()[:cut])
    return folder


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda folder: folder, "no folder"),
        (lambda _: "owner/absent", "owner/absent"),
        (lambda _: PACK, "config.json"),
        (lambda folder: changed_draft(folder, cut=100_000), "model.safetensors"),
        (lambda folder: changed_draft(folder, num_target_layers=40), "40"),
        (lambda folder: changed_draft(folder, draft=DRAFT2, output_multiplier=2), "output_multiplier"),
    ],
    ids=["missing", "not downloaded", "no draft", "damaged", "another target's", "other arithmetic"],
)
def test_a_bad_draft_gets_one_warning(build, plain, tmp_path, make, cause):
    flags = ["--draft-dir", make(tmp_path / "draft")]
    variables = environment(HF_HUB_OFFLINE="1", HF_HOME=str(tmp_path))
    command = [build / "mach", "check", PACK, "--device", "cpu", *flags]
    checked = subprocess.run(command, capture_output=True, text=True, check=True, env=variables)
    with serve(build, *flags, HF_HOME=str(tmp_path)) as server:
        (warning,) = warnings(server)
        assert checked.stderr == f"{warning}\n"
        assert "without the draft" in warning and cause in warning
        assert speculation(server) == {"draft": False, "lookup": True, "grammar": True, "block": None}
        assert (
            server.post(COMPLETIONS, **KNOWN_TEXT)["choices"]
            == plain.post(COMPLETIONS, **KNOWN_TEXT)["choices"]
        )


@pytest.mark.parametrize(
    ("draft", "name", "quant"),
    [
        (DRAFT, "fc.weight", "none"),
        (DRAFT, "fc.weight", "w4"),
        (DRAFT2, "layers.1.mlp.down_proj.weight", "w8"),
        (DRAFT2, "layers.0.mlp_conv.kernel_projection.weight", "w4"),
        (DRAFT2, "candidate_selector.hidden_projection.weight", "w4"),
        (DRAFT2, "candidate_selector.successor_codebook", "w4"),
    ],
)
def test_a_draft_with_damaged_numbers_gets_one_warning_and_runs_no_more(
    build, plain, tmp_path, draft, name, quant
):
    with edit_tensors(changed_draft(tmp_path / "draft", draft=draft) / "model.safetensors") as (tensors, _):
        values = tensors[name].floats()
        values[:, 3] = float("nan")
        tensors[name] = Tensor.of(values, "BF16")
    with serve(
        build, "--draft-dir", tmp_path / "draft", "--draft-block", "4", "--draft-quant", quant
    ) as server:
        reply = server.post(COMPLETIONS, **KNOWN_TEXT)
        assert not speculation(server)["draft"]
        assert get(server, "/v1/stats")["speculation"]["draft_passes"] == 1
    assert reply["choices"] == plain.post(COMPLETIONS, **KNOWN_TEXT)["choices"]
    (warning,) = warnings(server)
    assert "without the draft" in warning and "not finite" in warning


def test_a_draft_is_downloaded_by_its_id(build, tmp_path):
    with MockHub(read_folder(DRAFT)) as hub:
        user = User(build, tmp_path, hub.url)
        command = [build / "mach-serve", PACK, "--device", "cpu", "--draft-dir", MODEL]
        with Server(*command, env=user.environment) as server:
            assert speculation(server)["draft"] and not warnings(server)
        assert hub.downloads() == {"config.json", "model.safetensors"}
        assert user.run("list").split()[-1] == "draft"
        assert user.fetch() == hub.files and "warning" not in user.log


def test_a_model_is_not_downloaded_as_a_draft(build, tmp_path):
    with MockHub(read_folder(PACK)) as hub:
        assert "is no DFlash draft" in User(build, tmp_path, hub.url).fail(
            "bench", PACK, "--draft-dir", MODEL
        )
        assert not any(name.endswith(".safetensors") for name in hub.downloads())


def test_the_best_published_draft_is_used_once_it_is_downloaded(build, tmp_path):
    model = next(iter(PUBLISHED))
    for name, files in PUBLISHED.items():
        repository = tmp_path / f"models--{name.replace('/', '--')}"
        shutil.copytree(files, repository / "snapshots" / ("a" * 40))
        with serve(build, model=model, HF_HUB_CACHE=str(tmp_path)) as server:
            assert speculation(server)["draft"] == (files != PACK) and not warnings(server)
            assert any("a DFlash 2 draft" in line for line in server.log) == (files == DRAFT2)
            assert not any("mach pull" in line for line in server.log)


@pytest.mark.skipif(sys.platform == "darwin", reason="its linker cannot pretend a device")
def test_a_server_says_how_to_get_the_draft_where_it_pays(build, tmp_path):
    model, _, best = PUBLISHED
    shutil.copytree(PACK, tmp_path / f"models--{model.replace('/', '--')}" / "snapshots" / ("a" * 40))
    variables = environment(HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path), MACH_TEST_DEVICE="cuda")
    for flags in [], ["--target-only"]:
        with Server(build / "tests/server/mach-scripted", "serve", model, *flags, env=variables) as server:
            assert sum(f"mach pull {best}" in line for line in server.log) == (not flags)


def test_bench_speculates_only_when_asked(build):
    def bench(*flags):
        command = [
            build / "mach",
            "bench",
            PACK,
            "--device=cpu",
            "--prompt=8",
            "--generate=6",
            "--json",
            *flags,
        ]
        return json.loads(
            subprocess.run(command, stdout=subprocess.PIPE, check=True, env=environment()).stdout
        )

    assert "round_ms" not in bench()
    result = bench("--draft-dir", DRAFT, "--draft-block=8")
    assert result["round_ms"] > 0 and result["rounds"] + result["specdec_accepted"] >= 6
    assert bench("--synthetic-draft", "--draft-kind=dflash2", "--draft-block=8")["specdec_drafted"] > 0
    assert 6 * 7 <= result["specdec_drafted"] <= 7 * result["rounds"]


def test_dry_breaks_a_loop_alike_with_drafts_and_in_a_batch(plain, speculating):
    loop = {
        "prompt": [100] * 3,
        "max_tokens": 48,
        "temperature": 0,
        "logit_bias": {"100": 60},
        "return_token_ids": True,
    }

    def said(server, **fields):
        return [choice["token_ids"] for choice in server.post(COMPLETIONS, **loop, **fields)["choices"]]

    assert said(plain) == [[100] * 48]
    dry = {"dry_multiplier": 0.8, "dry_allowed_length": 2}
    (broken,) = said(plain, **dry)
    assert 4 < next(i for i, token in enumerate(broken) if token != 100) < 12
    before = accepted(speculating, "draft") + accepted(speculating, "lookup")
    assert said(speculating, **dry, n=3) == [broken] * 3
    assert accepted(speculating, "draft") + accepted(speculating, "lookup") > before
