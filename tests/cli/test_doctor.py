"""`mach doctor`."""

import getpass
import json
import re
import shutil
import socket
import subprocess

import pytest
from mock_hub import MockHub, read_folder
from serving import PACK, PATIENCE, Script, environment

from convert.commands import mach, packed
from support import Tensor, edit_tensors, small_config, write_plain

PUBLISHED = "SyzygyResearch/Mach-1-Additive-35B"


def doctor(program, *arguments, **variables):
    """The exit status, each label's finding, and the whole report."""
    command = [program, "doctor", *arguments, "--threads", "2"]
    env = environment() | variables
    result = subprocess.run(command, capture_output=True, text=True, env=env, timeout=5 * PATIENCE)
    findings = {line[:16].strip(): line[16:] for line in result.stdout.splitlines()}
    return result.returncode, findings, result.stdout


def test_without_a_model_it_tests_every_device_and_downloads_nothing(build, tmp_path):
    status, findings, report = doctor(build / "mach", HF_HUB_OFFLINE="1", HF_HOME=str(tmp_path))
    assert status == 0, report
    listed = json.loads(subprocess.check_output([build / "mach", "devices", "--json"]))["devices"]
    for name in "cuda", "metal", "vulkan", "cpu":
        assert findings[name].startswith("passed over: ") == all(each["name"] != name for each in listed)
    medians = re.match(r"ok against the reference: (\S+) in prefill.*, (\S+) in decoding", findings["error"])
    assert all(0 < float(median) < 0.02 for median in medians.groups())
    assert all(float(rate) > 0 for rate in re.findall(r"\d+\.\d", findings["speed"]))
    assert not list(tmp_path.iterdir())
    assert not {getpass.getuser(), socket.gethostname()} & set(report.split())


@pytest.fixture
def private_pack(tmp_path):
    return shutil.copytree(PACK, tmp_path / "secret-project", copy_function=shutil.copyfile)


def test_a_damaged_model_fails_and_stays_unnamed(build, private_pack):
    (private_pack / "packed/experts/L01.safetensors").write_bytes(b"")
    status, findings, report = doctor(build / "mach", private_pack, "--device", "cpu")
    assert status == 1 and findings["model"].startswith("FAILED: MODEL/packed/experts/L01.safetensors")
    assert "free" in findings["cpu"] and "secret" not in report


@pytest.mark.parametrize("model", ["secret/project", "secret/project@v1", "secret/absent"])
def test_a_model_that_cannot_be_had_stays_unnamed(build, tmp_path, model):
    with MockHub(read_folder(PACK) | {"config.json": b'{"model_type": "mamba"}'}) as hub:
        hub.model = "secret/project"
        variables = {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0", "HF_HUB_CACHE": str(tmp_path)}
        status, findings, report = doctor(build / "mach", model, "--device", "cpu", **variables)
    assert "secret" not in report and str(tmp_path) not in report
    assert status == 1 and findings["model"].startswith("FAILED") and "mach check" in findings["model"]


def test_logits_that_are_not_finite_fail(build, private_pack):
    with edit_tensors(private_pack / "extras.safetensors") as (tensors, _):
        name = next(name for name in tensors if "in_proj_a" in name)
        tensors[name] = Tensor.of(tensors[name].floats() * float("nan"), "BF16")
    status, findings, _ = doctor(build / "mach", private_pack, "--device", "cpu")
    assert (status, findings["test"]) == (1, "FAILED: its logits are not finite")
    assert "known answer" not in findings


def doctor_as_published(program, files, cache, **variables):
    """A model is taken for the published one by its name, or by a shape that is too large for a test."""
    with MockHub(files) as hub:
        hub.model = PUBLISHED
        variables |= {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0", "HF_HUB_CACHE": str(cache)}
        return doctor(program, PUBLISHED, "--device", "cpu", **variables)


@pytest.mark.parametrize(
    ("prompt_tokens", "token", "verdict"), [(11, 780, "ok"), (11, 5, "FAILED"), (12, 780, "FAILED")]
)
def test_the_published_pack_must_give_the_known_answer(build, tmp_path, prompt_tokens, token, verdict):
    """The tiny pack stands in for it, with a scripted decoder."""
    files = read_folder(PACK)
    files["tokenizer.json"] = files["tokenizer.json"].replace(b"<|reserved_32|>", b"Here")
    files["chat_template.jinja"] = b"<|im_start|>" * prompt_tokens
    script = Script(build, tmp_path)
    script.say(token)
    status, findings, report = doctor_as_published(script.program, files, tmp_path / "hub", **script.env)
    assert findings["known answer"].startswith(verdict) and status == (verdict != "ok"), report


def test_a_conversion_of_such_a_model_owes_no_known_answer(build, tmp_path):
    source = write_plain(tmp_path / "source", small_config("qwen3_5_moe", num_hidden_layers=1, num_experts=4))
    packed(
        mach(build, "convert", source, "--out", tmp_path / "pack", "--no-calibration", "--expert-bits", "1.5")
    )
    status, findings, report = doctor_as_published(
        build / "mach", read_folder(tmp_path / "pack"), tmp_path / "hub"
    )
    assert status == 0 and "speed" in findings and "known answer" not in findings, report
