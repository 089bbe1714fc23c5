#!/usr/bin/env python3
"""Measures a served model's perplexity on a text, and how far a second server's predictions are from it.

    mach serve HuggingFaceTB/SmolLM2-135M-Instruct --port 8080 &
    mach serve smol-pack --port 8081 &
    bench/perplexity.py book.txt http://127.0.0.1:8080/v1 http://127.0.0.1:8081/v1

The text is cut at white space into windows, and each is scored by itself, but for its first token. A
server shows only its likeliest tokens, so the divergence pools all the others, and is a lower bound.
"""

import argparse
import codecs
import json
import math
import os
import sys
import urllib.error
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

TOP_TOKENS = 20
PATIENCE = 3600  # seconds for one window


@dataclass
class Position:
    token: str
    logprob: float
    likeliest: dict[str, float]


def read_text(file: Path) -> str:
    raw = file.read_bytes()
    wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return raw.decode("utf-16" if wide else "utf-8-sig").replace("\r\n", "\n")


def windows(text: str, size: int) -> Iterator[str]:
    start = 0
    while start < len(text):
        end = start + size
        if end < len(text):
            space = max(text.rfind(blank, start + size // 2, end) for blank in " \n")
            end = space if space > start else end
        yield text[start:end]
        start = end


def score(url: str, text: str, top: int) -> list[Position]:
    body = {"prompt": text, "max_tokens": 0, "echo": True, "logprobs": top}
    headers = {"Content-Type": "application/json"}
    if key := os.environ.get("MACH_API_KEY"):
        headers["Authorization"] = f"Bearer {key}"
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        request = urllib.request.Request(f"{url.rstrip('/')}/completions", json.dumps(body).encode(), headers)
        with direct.open(request, timeout=PATIENCE) as response:
            reply = json.load(response)["choices"][0]["logprobs"]
    except urllib.error.HTTPError as error:
        sys.exit(f"{url} answered {error.code}: {' '.join(error.read().decode(errors='replace').split())}")
    except (OSError, ValueError) as error:
        sys.exit(f"cannot use {url}: {error}; start `mach serve` and give the address that it prints")
    rows = zip(reply["tokens"], reply["token_logprobs"], reply["top_logprobs"], strict=True)
    return [Position(token, logprob, likeliest or {}) for token, logprob, likeliest in rows][1:]


def divergence(p: dict[str, float], q: dict[str, float]) -> float:
    """KL(p || q) in nats, over the tokens that both list and one more outcome for all the rest."""
    pairs = [(math.exp(p[token]), math.exp(q[token])) for token in p if token in q]
    rest = [max(1 - math.fsum(pair[side] for pair in pairs), 1e-7) for side in (0, 1)]  # FP32's resolution
    return math.fsum(a * math.log(a / b) for a, b in [*pairs, (rest[0], rest[1])] if a > 0 and b > 0)


def favourite(position: Position) -> str:
    return max(position.likeliest, key=position.likeliest.__getitem__)


def perplexity(positions: list[Position]) -> float:
    return math.exp(-fmean(position.logprob for position in positions))


def measure(texts: list[str], url: str, other: str | None) -> dict[str, float]:
    top = TOP_TOKENS if other else 0
    first = [position for text in texts for position in score(url, text, top)]
    if not first:
        sys.exit("the text has no tokens to score; give a longer one")
    result = {"tokens": len(first), "perplexity": perplexity(first)}
    if not other:
        return result
    second = [position for text in texts for position in score(other, text, top)]
    if [position.token for position in first] != [position.token for position in second]:
        sys.exit("the two servers cut the text into different tokens; compare models with one tokenizer")
    pairs = list(zip(first, second, strict=True))
    return result | {
        "other_perplexity": perplexity(second),
        "kl_lower_bound": fmean(divergence(a.likeliest, b.likeliest) for a, b in pairs),
        "top_token_agreement": fmean(favourite(a) == favourite(b) for a, b in pairs),
    }


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("text", type=Path, help="a file in UTF-8 or UTF-16")
    parser.add_argument("url", help="the server's address, ending in /v1; MACH_API_KEY gives its key")
    parser.add_argument("other", nargs="?", help="a second server, to compare with the first")
    parser.add_argument("--window", type=positive, default=4000, help="characters in a window (4000)")
    parser.add_argument("--windows", type=positive, help="score only this many, spread evenly over the text")
    args = parser.parse_args()
    try:
        texts = list(windows(read_text(args.text), args.window))
    except (OSError, UnicodeError) as error:
        sys.exit(f"cannot read {args.text}: {error}; name a text file in UTF-8")
    count = min(args.windows or len(texts), len(texts))
    print(json.dumps(measure([texts[i * len(texts) // count] for i in range(count)], args.url, args.other)))


if __name__ == "__main__":
    main()
