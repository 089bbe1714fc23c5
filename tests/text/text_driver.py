"""The Python side of text_driver.c, and random text for both the tokenizer's and the templates' tests."""

import json
import subprocess

ARGUMENT, NOT_FOUND, FORMAT, UNSUPPORTED = 1, 2, 3, 4  # mach_status

FRAGMENTS = [
    *["the", " the", "The", " quick", "brown", "_fox", "isn't", "WE'LL", "'s", "'ſ", "'", "I'M", "aaaa"],
    *["0", "42", "12345678", "3.14", "٣٤", "½", "Ⅷ", "²"],
    *[
        " ",
        " ",
        "  ",
        "    ",
        "\n",
        "\n\n",
        "\r\n",
        "\r",
        "\t",
        " \n ",
        "\x0b",
        "\x1c",
        "\x85",
        "\xa0",
        "\u3000",
    ],
    *["\u180e", "\u2028", "\u200b", "\u200d", "\ufeff", "\0", "\x04", "\x7f", "\xad", "\U0010ffff"],
    *["!", "...", "();", "{}", "<", ">", "|", '"', "\\", "->", "#", "&", "/", "{{", "%}"],
    *["é", "e\u0301", "\u0301", "\u0323\u0307", "\u0307\u0323", "\u0338", "Å", "\u212b", "ß", "ﬁ", "İ", "ǅ"],
    *["привет", "γειά", "مرحبا", "שָׁלוֹם", "नमस्ते", "\u0958", "ภาษาไทย", "你好", "世界。", "か\u3099", "\uf900"],
    *[
        "한글",
        "\u1100",
        "\u1161",
        "\u11a8",
        "\u11a7",
        "가",
        "😀",
        "👩‍👩‍👧",
        "🇳🇿",
        "𝒜",
        "\U00011f04",
        "\U0002ebf0",
    ],
    *["<|im_start|>", "<|im_end|>", "<|im_end|", "<|endoftext|>", "<think>", "</think>", "<tool_call>"],
]


def random_text(rng, most=24, fragments=FRAGMENTS):
    return "".join(rng.choices(fragments, k=rng.randint(0, most)))


def ask(build, requests):
    """One answer for each request. The time limit only keeps a quadratic run from hanging the suite."""
    lines = "".join(json.dumps(request, ensure_ascii=False) + "\n" for request in requests)
    result = subprocess.run(
        [build / "tests/text/text_driver"],
        input=lines.encode(),
        stdout=subprocess.PIPE,
        check=True,
        timeout=300,
    )
    answers = [json.loads(line.decode()) for line in result.stdout.splitlines()]
    assert len(answers) == len(requests)
    return answers
