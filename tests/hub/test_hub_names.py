"""What MODEL may be, what `mach check` leaves behind, and the original Mach's downloads."""

import json
import shutil
from pathlib import Path

import pytest
from mock_hub import MODEL, TINY_PACK, read_folder

OFFLINE = {"HF_HUB_OFFLINE": "1"}


@pytest.mark.parametrize(
    "name",
    [
        "{hub}/owner/model",
        "https://huggingface.co/owner/model/",
        "https://huggingface.co/owner/model/tree/main",
        "https://huggingface.co/owner/model/blob/main/config.json",
        "https://www.huggingface.co/owner/model?library=transformers",
        "huggingface.co/owner/model/discussions",
        "hf.co/owner/model",
        "hf://owner/model",
        "owner/model@main",
    ],
)
def test_an_address_names_its_repository(hub, user, name):
    assert user.run("pull", name.format(hub=hub.url)) == str(user.repository / "snapshots" / hub.commit)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("https://example.test/owner/model", "not on Hugging Face"),
        ("hf.co/owner/model:Q4_K_M", "GGUF"),
        ("qwen3:8b", "Ollama"),
        ("owner/model@", "owner/name"),
        ("owner/model@../../x", "owner/name"),
        ("owner/model@a/../b", "owner/name"),
        ("owner/model@a?b", "owner/name"),
        ("owner/model@" + "a" * 200, "owner/name"),
    ],
)
def test_a_wrong_name_never_reaches_the_hub(hub, user, name, words):
    assert words in user.fail("pull", name) and hub.requests == []


@pytest.mark.parametrize("branch", ["v2", "refs/pr/1"])
def test_revisions_lie_side_by_side(hub, user, branch):
    main = user.run("resolve", MODEL)
    user.fail("resolve", f"{MODEL}@{branch}", variables=OFFLINE)
    hub.branch, hub.commit = branch, "b" * 40
    other = user.run("pull", f"{MODEL}@{branch}")
    assert Path(other).name == hub.commit
    assert user.run("pull", MODEL, "--revision", branch) == other
    for name in (
        f"{MODEL}@{branch}",
        f"{MODEL}@{hub.commit}",
        f"{MODEL}@{hub.commit[:7]}",
        f"model@{branch}",
        f"hf.co/{MODEL}/tree/{branch.replace('/', '%2F')}",
    ):
        assert user.run("resolve", name, variables=OFFLINE) == other
    assert user.run("resolve", MODEL, variables=OFFLINE) == main
    user.fail("resolve", f"{MODEL}@{hub.commit[:6]}", variables=OFFLINE)
    assert "together" in user.fail("remove", f"{MODEL}@{branch}")


def test_a_bare_name_stands_for_the_one_cached_model(hub, user):
    folder = user.run("pull", MODEL)
    assert user.run("resolve", "Model") == folder
    hub.model = "other/model"
    user.run("pull", hub.model)
    assert "name its owner" in user.fail("remove", "model")
    user.run("rm", hub.model)
    assert user.run("remove", "model").startswith(f"removed {MODEL}")


def test_a_near_miss_gets_a_suggestion(hub, user):
    user.run("pull", MODEL)
    for typed in "modle", "owner/modl", "onwer/model":
        assert user.fail("run", typed, "Hi").endswith(f"Did you mean {MODEL}?")
    assert user.fail("pull", "smollm2").endswith("Did you mean HuggingFaceTB/SmolLM2-135M-Instruct?")
    assert "Did you mean" not in user.fail("pull", "somebody/else")
    assert "Did you mean" not in user.fail("pull", "SyzygyResearch/Mach-1-Additive-35B")


def test_check_leaves_nothing_behind(hub, user, tmp_path):
    (tmp_path / "tmp").mkdir()
    assert "not downloaded" in user.run(
        "check", MODEL, "--device", "cpu", variables={"TMPDIR": tmp_path / "tmp"}
    )
    assert user.run("list") == "" and not any((tmp_path / "tmp").iterdir())


def test_check_judges_a_folder_that_has_only_settings(hub, user):
    (user.home / "config.json").write_bytes(hub.files["config.json"])
    assert user.run("check", ".").splitlines() == [
        "support       supported, as far as its settings tell",
        "architecture  llama, 1 layers, up to 2048 tokens",
        "weights       none in the folder, so memory is not judged",
    ]
    (user.home / "config.json").write_text('{"model_type": "bert"}')
    process = user.start("check", ".")
    output, error = process.communicate(timeout=60)
    assert (process.returncode, output.split()) == (1, ["support", "unsupported"]) and "bert" in error


def test_local_only_forbids_the_network(hub, user):
    process = user.start("check", MODEL, "--local-only")
    assert "--local-only" in process.communicate(timeout=60)[1] and hub.requests == []


def as_the_original_downloads(cache, commit):
    folder = shutil.copytree(TINY_PACK, cache / f"raw/owner--model@{commit}", copy_function=shutil.copyfile)
    folder.chmod(0o755)
    (folder / "chat_template.jinja").unlink()
    return folder


def test_the_originals_download_is_used_where_it_lies(hub, user):
    folder = as_the_original_downloads(user.home / ".cache/mach", hub.commit)
    for name in MODEL, "model", f"{MODEL}@{hub.commit[:8]}":
        assert user.run("resolve", name) == str(folder)
    assert hub.requests == []
    user.fail("resolve", f"{MODEL}@{'b' * 40}")
    (entry,) = json.loads(user.run("models", "--json"))
    assert (entry["id"], entry["revision"], entry["state"]) == (MODEL, hub.commit, "ready")
    assert str(folder) in user.fail("remove", MODEL) and folder.exists()


def test_only_what_the_original_lacks_is_downloaded(hub, user):
    hub.files = read_folder(TINY_PACK)
    folder = as_the_original_downloads(user.home / ".cache/mach", "b" * 40)
    (folder / "extras.safetensors").unlink()
    (folder / "tokenizer.json").write_bytes(hub.files["tokenizer.json"].replace(b"a", b"b"))
    snapshot = Path(user.run("resolve", MODEL))
    assert hub.downloads() == {"extras.safetensors", "tokenizer.json", "chat_template.jinja"}
    (folder / "config.json").unlink()
    assert read_folder(snapshot) == hub.files


def test_cache_dir_is_searched_and_takes_new_downloads(hub, user, tmp_path):
    folder = as_the_original_downloads(tmp_path / "big disk", hub.commit)
    flag = f"--cache-dir={tmp_path / 'big disk'}"
    assert "not downloaded" not in user.run("check", MODEL, flag, "--local-only", "--device=cpu")
    hub.model = "owner/second"
    assert user.run("pull", hub.model, flag).startswith(str(folder.parent.parent / "hub"))
    assert [each["id"] for each in json.loads(user.run("list", "--json", flag))] == [MODEL, hub.model]
    assert user.run("list", "--json") == "[]"
