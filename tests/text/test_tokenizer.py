"""The tokenizer against the `tokenizers` library."""

import copy
import json
import random
from pathlib import Path

import pytest
from text_driver import FORMAT, FRAGMENTS, NOT_FOUND, UNSUPPORTED, ask, random_text
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as pre

TINY = Path(__file__).parent.parent / "fixtures/tiny-pack"
TINY_SPEC = json.loads((TINY / "tokenizer.json").read_text())
CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
QWEN3 = CONTRACTIONS + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + SPACES
LLAMA3 = QWEN3.replace(r"|\p{N}|", r"|\p{N}{1,3}|")


def byte_level(*steps, use_regex=False):
    return pre.Sequence([*steps, pre.ByteLevel(add_prefix_space=False, use_regex=use_regex)])


def split(pattern):
    return pre.Split(Regex(pattern), "isolated")


STYLES = {
    "qwen3": byte_level(split(QWEN3)),
    "llama3": byte_level(split(LLAMA3)),
    "smollm2": byte_level(pre.Digits(individual_digits=True), use_regex=True),
    "gpt2": pre.ByteLevel(add_prefix_space=False),
    "several-steps": byte_level(pre.Digits(), split(r"(?:\p{L}|-)+"), split(r"\s+$")),
}


def train(style):
    """Trained on unsplit text, so that merges cross every kind of word boundary and a wrong cut shows."""
    rng = random.Random(style)
    tokenizer = Tokenizer(models.BPE(ignore_merges=style == "llama3"))
    tokenizer.pre_tokenizer = byte_level()
    alphabet = [c for c in pre.ByteLevel.alphabet() if style != "smollm2" or c != "Ą"]  # it lacks byte 4
    corpus = [random_text(rng, 6).replace("\x04", "") for _ in range(4000)]
    trainer = trainers.BpeTrainer(vocab_size=3000, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(corpus, trainer)
    tokenizer.pre_tokenizer, tokenizer.decoder = STYLES[style], decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    if style == "qwen3":
        tokenizer.normalizer = normalizers.NFC()
    if style == "llama3":
        begin = ("<|im_start|>", tokenizer.token_to_id("<|im_start|>"))
        first = processors.TemplateProcessing("<|im_start|> $A", special_tokens=[begin])
        tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), first])
    spec = json.loads(tokenizer.to_str())
    if style == "llama3":  # words that no merge reaches
        del spec["model"]["merges"][300::3]
    if style == "gpt2":  # as old files are written
        spec["model"]["merges"] = [" ".join(pair) for pair in spec["model"]["merges"]]
        del spec["model"]["type"], spec["pre_tokenizer"]["use_regex"]
    return spec


def save(folder, spec, config=None):
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    if config is not None:
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def load(folder):
    return Tokenizer.from_file(str(folder / "tokenizer.json"))


def encode(build, folder, texts):
    return [a["ids"] for a in ask(build, [{"open": str(folder)}, *({"text": text} for text in texts)])[1:]]


def assert_same_ids(build, folder, texts):
    expected = load(folder).encode_batch_fast(texts, add_special_tokens=False)
    actual = encode(build, folder, texts)
    assert [text[:200] for text, a, e in zip(texts, actual, expected, strict=True) if a != e.ids][:5] == []


def assert_same_tokenizer(build, folder, count):
    rng = random.Random(1)
    sources = [Path(__file__).read_text(), (Path(__file__).parent / "text_driver.c").read_text()]
    assert_same_ids(build, folder, ["", *FRAGMENTS, *sources, *(random_text(rng) for _ in range(count))])

    reference, (found,) = load(folder), ask(build, [{"open": str(folder)}])
    added = reference.get_added_tokens_decoder()
    assert found["size"] == reference.get_vocab_size()
    assert [found["begin"]] == (reference.encode("").ids or [-1])
    assert found["special"] == sorted(i for i, token in added.items() if token.special)
    spellings = [bytes.fromhex(spelling) for spelling in found["bytes"]]
    for ids in [[i] for i in range(found["size"])] + [reference.encode(text).ids for text in FRAGMENTS]:
        text = b"".join(spellings[i] for i in ids).decode(errors="replace")
        assert text == reference.decode(ids, skip_special_tokens=False)


def test_tiny_pack(build):
    assert_same_tokenizer(build, TINY, 2000)


@pytest.mark.parametrize("style", STYLES)
def test_trained_tokenizers(build, tmp_path, style):
    assert_same_tokenizer(build, save(tmp_path, train(style)), 2000)


@pytest.mark.heavy
def test_real_smollm2(build):
    from huggingface_hub import snapshot_download

    folder = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns="tokenizer*.json")
    assert_same_tokenizer(build, Path(folder), 20000)


def assert_same_classes(build, folder, characters):
    """Each character follows a letter, a digit, a sign and a tab, and merges with the one of its class."""
    spec = copy.deepcopy(TINY_SPEC) | {"normalizer": None, "added_tokens": []}
    alphabet = sorted(pre.ByteLevel.alphabet())
    merges = [[before, byte] for before in "a1!ĉ" for byte in alphabet]
    spec["model"] |= {
        "merges": merges,
        "vocab": {t: i for i, t in enumerate([*alphabet, *map("".join, merges)])},
    }
    spec["pre_tokenizer"]["pretokenizers"][0]["pattern"]["Regex"] = r"\p{L}+|\p{N}+|[!\p{M}]+|\s+"
    probes = [f"a{c}1{c}!{c}\t{c}" for c in characters]
    assert_same_ids(
        build, save(folder, spec), ["".join(probes[i : i + 16]) for i in range(0, len(probes), 16)]
    )


def known_characters(codes):
    """Those that the reference has a category for. A later PCRE2 may know more."""
    text = "".join(chr(code) for code in codes if not 0xD800 <= code < 0xE000)
    return "".join(piece for piece, _ in pre.Split(Regex(r"\p{Cn}+"), "removed").pre_tokenize_str(text))


def test_classes_of_spaces_and_recent_characters(build, tmp_path):
    codes = [*range(0x3100), *range(0x10D00, 0x12000), *range(0x2EB00, 0x2EF00)]
    assert_same_classes(build, tmp_path, known_characters(codes))


@pytest.mark.heavy
def test_classes_of_all_characters(build, tmp_path):
    assert_same_classes(build, tmp_path, known_characters(range(0xF0000)))


def test_normalisation(build):
    """Characters as old as Unicode 9 only: the reference leaves later ones as they are."""
    rng = random.Random(2)
    blocks = [(0x41, 0x7B), (0xC0, 0x180), (0x300, 0x370), (0x9BC, 0x9E0), (0xF40, 0xF85), (0x1100, 0x1200)]
    blocks += [(0x1E00, 0x2000), (0x3041, 0x309B), (0xAC00, 0xAC40), (0xFB1D, 0xFB50), (0x1D15E, 0x1D173)]
    alphabets = [[chr(c) for block in rng.sample(blocks, 3) for c in range(*block)] for _ in range(200)]
    assert_same_ids(
        build, TINY, [random_text(rng, 30, alphabet) for alphabet in alphabets for _ in range(10)]
    )


LONG_RUNS = ["a", " ", " \t", "\n", "7", "!", "你", "the", "<|im_", "\u0301\u0323", "\u180e"]


@pytest.mark.parametrize("style", ["qwen3", "smollm2", "several-steps"])
def test_long_runs(build, tmp_path, style):
    texts = [run * (20_000 // len(run)) + "x" for run in LONG_RUNS[:: 1 if style != "several-steps" else 7]]
    assert_same_ids(build, save(tmp_path, train(style)), texts)


@pytest.mark.parametrize("run", ["the", " ", " \n", "\u0323\u0301"])
def test_megabyte_runs_come_back_whole(build, run):
    text = "!" + run * (2**20 // len(run.encode())) + "x"
    opened, answer = ask(build, [{"open": str(TINY)}, {"text": text}])
    whole = bytes.fromhex(
        "".join(opened["bytes"][i] for i in answer["ids"])
    ).decode() == normalizers.NFC().normalize_str(text)
    assert whole


@pytest.mark.parametrize("seed", range(8))
def test_flags_of_added_tokens(build, tmp_path, seed):
    rng = random.Random(seed)
    contents = ["<a>", "<a><b>", "<b>", "a><", "qq", "qqq", "<e\u0301>", "[ ]"]
    tokenizer = load(TINY)
    for content in contents:
        flags = ["single_word", "lstrip", "rstrip", "normalized", "special"]
        tokenizer.add_tokens([AddedToken(content, **{flag: rng.random() < 0.4 for flag in flags})])
    fragments = [
        *contents,
        "<é>",
        "<",
        "q",
        " ",
        "  ",
        "\n",
        "\u3000",
        "x",
        "_",
        "é",
        "1",
        ".",
        "\u0338",
        "\0",
    ]
    texts = [random_text(rng, 10, fragments) for _ in range(400)]
    assert_same_ids(build, save(tmp_path, json.loads(tokenizer.to_str())), texts)


def test_added_tokens_of_the_config(build, tmp_path):
    size = load(TINY).get_vocab_size()
    added = {
        str(size + 2): {"content": "<audio>", "special": True, "rstrip": True},
        "750": {"content": "<renamed>", "special": True},
        "762": {"content": "<tool_call>", "special": True},
    }
    save(tmp_path, TINY_SPEC, {"added_tokens_decoder": added})
    opened, answer = ask(build, [{"open": str(tmp_path)}, {"text": "<audio> <|im_end|><tool_call>"}])
    assert answer["ids"] == [size + 2, 750, 762]
    assert opened["size"] == size + 3
    assert opened["bytes"][size:] == ["", "", b"<audio>".hex()]
    assert {size + 2, 762} <= set(opened["special"])


@pytest.mark.parametrize("normalized", [False, True])
def test_quoted_control_tokens_stay_text(build, tmp_path, normalized):
    spec = copy.deepcopy(TINY_SPEC)
    for token in spec["added_tokens"]:
        token["normalized"] = normalized
    plain = Tokenizer.from_str(json.dumps(spec | {"added_tokens": []}))
    rng = random.Random(3)
    requests, expected = [], []
    for _ in range(300):
        text = "\n" + random_text(rng) + "<|im_"  # the template's own bytes finish this spelling
        quoted = "0" * len("<|im_start|>") + "1" * len(text.encode()) + "0" * len("end|><|im_end|>")
        requests.append({"text": f"<|im_start|>{text}end|><|im_end|>", "quoted": quoted})
        expected.append({"ids": [749, *plain.encode(text + "end|>").ids, 750]})
    assert ask(build, [{"open": str(save(tmp_path, spec))}, *requests])[1:] == expected


SPLIT = "pre_tokenizer.pretokenizers.0"
TRAILING = {
    "type": "TemplateProcessing",
    "single": [{"Sequence": {"id": "A"}}, {"SpecialToken": {"id": "x"}}],
}


@pytest.mark.parametrize(
    ("place", "value", "status", "named"),
    [
        ("model.type", "Unigram", UNSUPPORTED, "Unigram"),
        ("model.dropout", 0.1, UNSUPPORTED, "dropout"),
        ("model.continuing_subword_prefix", "##", UNSUPPORTED, "continuing_subword_prefix"),
        ("model.end_of_word_suffix", "</w>", UNSUPPORTED, "end_of_word_suffix"),
        ("model", {"byte_fallback": True, "vocab": {"▁": 0}, "merges": []}, UNSUPPORTED, "byte_fallback"),
        ("normalizer", {"type": "Sequence", "normalizers": [{"type": "NFKC"}]}, UNSUPPORTED, "NFKC"),
        ("pre_tokenizer", {"type": "Metaspace"}, UNSUPPORTED, "Metaspace"),
        ("pre_tokenizer", None, UNSUPPORTED, "ByteLevel"),
        ("pre_tokenizer", {"type": "ByteLevel", "add_prefix_space": True}, UNSUPPORTED, "add_prefix_space"),
        (SPLIT + ".behavior", "Removed", UNSUPPORTED, "Removed"),
        (SPLIT + ".invert", True, UNSUPPORTED, "invert"),
        (SPLIT + ".pattern", {"String": " "}, UNSUPPORTED, "String"),
        (SPLIT + ".pattern.Regex", "(", UNSUPPORTED, "parenthesis"),
        (SPLIT + ".pattern.Regex", "a*", UNSUPPORTED, "a*"),
        ("post_processor", {"type": "RobertaProcessing"}, UNSUPPORTED, "RobertaProcessing"),
        ("post_processor", TRAILING, UNSUPPORTED, "TemplateProcessing"),
        ("decoder", {"type": "WordPiece"}, UNSUPPORTED, "WordPiece"),
        ("model", None, FORMAT, '"model"'),
        ("model.vocab", [], FORMAT, '"vocab"'),
        ("model.vocab.a", -1, FORMAT, "id -1"),
        ("model.vocab.a", 2**40, FORMAT, f"id {2**40}"),
        ("model.vocab.a", 700, FORMAT, "two tokens have the id 700"),
        ("model.merges", None, FORMAT, '"merges"'),
        ("model.merges.2", "ab", FORMAT, "merge 3"),
        ("model.merges.2", ["a", "nowhere"], FORMAT, "merge 3"),
        ("model.merges.2", ["a", 1], FORMAT, "merge 3"),
        ("added_tokens.0.id", "7", FORMAT, 'id "7"'),
        ("added_tokens.0.content", None, FORMAT, '"content"'),
    ],
)
def test_refusals_name_their_cause(build, tmp_path, place, value, status, named):
    parent = spec = copy.deepcopy(TINY_SPEC)
    *parents, last = (int(key) if key.isdigit() else key for key in place.split("."))
    for key in parents:
        parent = parent[key]
    parent[last] = value
    (answer,) = ask(build, [{"open": str(save(tmp_path, spec))}])
    assert answer["status"] == status
    assert answer["error"].startswith(f"{tmp_path}/tokenizer.json: ")
    assert named in answer["error"]


def test_missing_cut_and_resaved_files(build, tmp_path):
    file, request = tmp_path / "tokenizer.json", [{"open": str(tmp_path)}]
    assert ask(build, request)[0]["status"] == NOT_FOUND
    file.write_text(json.dumps(TINY_SPEC)[:-100])
    assert ask(build, request)[0]["status"] == FORMAT
    file.write_text(json.dumps(TINY_SPEC, indent=2, ensure_ascii=False), encoding="utf-8-sig", newline="\r\n")
    assert ask(build, request) == ask(build, [{"open": str(TINY)}])
