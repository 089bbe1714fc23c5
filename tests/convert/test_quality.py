"""`mach convert` measures its pack, and chooses the experts' bits by that."""

import re
import signal

import pytest

from convert.commands import QUICK, TEXT, complaint, evaluate, mach, packed, stop_at
from hub.mock_hub import read_folder
from support import Tensor, edit_tensors, small_config, write_plain

CONFIG = small_config("qwen3_moe", hidden_size=64, head_dim=16, num_experts=4, num_experts_per_tok=2)
BLIND = ("--no-calibration",)
# Gains of the final norm, at which 1.5 bits diverge a little under 0.5 nats, a little over, and so around 2.
GOOD, BAD, WORSE, HOPELESS = 0.65, 0.72, 2.4, 2.6


def sharpened(folder, gain):
    """The same errors diverge more as the logits grow."""
    with edit_tensors(write_plain(folder, CONFIG) / "model.safetensors") as (tensors, _):
        tensors["model.norm.weight"] = Tensor.of(tensors["model.norm.weight"].floats() * gain, "BF16")
    return folder


def convert(build, source, out, *flags):
    packed(result := mach(build, "convert", source, "--out", out, *flags))
    return result


def figures(result):
    found = re.search(r"KL divergence ([\d.]+) nats .* top-token agreement ([\d.]+)%", result.stdout)
    return float(found[1]), float(found[2]) / 100


def test_experts_keep_1_5_bits_under_the_limit(build, tmp_path):
    source, out, text = sharpened(tmp_path / "source", GOOD), tmp_path / "out", tmp_path / "text"
    result = convert(build, source, out, *BLIND)
    divergence, agreement = figures(result)
    assert 0.4 < divergence < 0.5 and (out / "packed/experts").is_dir()
    assert "not using" not in result.stderr and "much worse" not in result.stderr

    text.write_text(TEXT * 8, encoding="utf-8")  # to a random model, all texts are much alike
    other = evaluate(build, out, text, "--against", source)
    assert divergence == pytest.approx(other["kl_divergence"], rel=0.5)
    assert agreement == pytest.approx(other["top_token_agreement"], abs=0.2)


def test_experts_take_4_bits_over_the_limit_unless_forced(build, tmp_path):
    source = sharpened(tmp_path / "source", BAD)
    forced = convert(build, source, tmp_path / "forced", *BLIND, "--expert-bits", "1.5")
    assert 0.5 < figures(forced)[0] < 0.6 and "much worse" in forced.stderr
    assert (tmp_path / "forced/packed/experts").is_dir()

    chosen = convert(build, source, tmp_path / "chosen", *BLIND)
    assert "the pack has a KL divergence of 0.5" in chosen.stderr and "with 4 bits" in chosen.stderr
    assert figures(chosen)[0] < 0.5 and not (tmp_path / "chosen/packed/experts").exists()


def test_a_rough_pack_under_4_nats_gets_its_calibration(build, tmp_path):
    result = convert(build, sharpened(tmp_path / "source", WORSE), tmp_path / "out", *QUICK)
    assert "the rough copy has" not in result.stderr


def test_a_file_of_text_has_a_rough_pack_only_to_try_1_5_bits(build, tmp_path):
    (text := tmp_path / "text").write_text(TEXT, encoding="utf-8")
    worse, hopeless = sharpened(tmp_path / "worse", WORSE), sharpened(tmp_path / "hopeless", HOPELESS)
    early = convert(build, hopeless, tmp_path / "early", "--calibration", text)
    assert "the rough copy has a KL divergence" in early.stderr
    forced = convert(build, hopeless, tmp_path / "forced", "--calibration", text, "--expert-bits", "4")
    assert "rough" not in forced.stderr
    assert read_folder(tmp_path / "early") == read_folder(tmp_path / "forced")
    late = convert(build, worse, tmp_path / "late", "--calibration", text)
    assert "the pack has a KL divergence" in late.stderr


def test_a_passed_trial_changes_no_byte_and_is_not_repeated(build, tmp_path):
    (text := tmp_path / "text").write_text(TEXT, encoding="utf-8")
    source, out = sharpened(tmp_path / "source", GOOD / 2), tmp_path / "out"
    convert(build, source, tmp_path / "forced", "--calibration", text, "--expert-bits", "1.5")
    words = [build / "mach", "convert", source, "--out", out, "--calibration", text]
    assert stop_at(words, out / ".mach-partial/pack/packed/ne/L00.safetensors", signal.SIGKILL) == -9
    (out / ".mach-partial/rough").touch()  # another rough pack would fail on it
    assert "resuming" in convert(build, source, out, "--calibration", text).stderr
    assert read_folder(out) == read_folder(tmp_path / "forced")


def test_a_hopeless_rough_pack_decides_early_and_for_good(build, tmp_path):
    source, out = sharpened(tmp_path / "source", HOPELESS), tmp_path / "out"
    expected = convert(build, source, tmp_path / "four", *QUICK, "--expert-bits", "4")
    whole = convert(build, source, tmp_path / "whole", *QUICK)
    assert "the rough copy has a KL divergence" in whole.stderr

    words = ["convert", source, "--out", out, *QUICK]
    marker = out / ".mach-partial/second/pack/packed/ne/L00.safetensors"
    assert stop_at([build / "mach", *words], marker, signal.SIGKILL) == -9
    assert "unfinished conversion" in complaint(mach(build, *words, "--expert-bits", "1.5"))
    resumed = convert(build, source, out, *QUICK)
    assert "resuming with 4 bits" in resumed.stderr and "the rough copy has" not in resumed.stderr
    assert read_folder(out) == read_folder(tmp_path / "whole") == read_folder(tmp_path / "four")
    assert figures(resumed) == figures(whole) == figures(expected)
