#!/usr/bin/env python3
"""Times constrained decoding on a model's vocabulary: compiling 25 tools, and each token's mask in calls.

    bench/grammar.py MODEL_DIRECTORY [--tools tools.json]

Only the directory's tokenizer is read. `--tools` names a JSON list of {"name", "parameters"}, whose
compilation is timed as well. Each reply gets a new matcher, so no mask is known beforehand. Times are the
thread's CPU time.
"""

import argparse
import json
import sys
from pathlib import Path
from statistics import fmean, median
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT / "tests/grammar"))

from grammar_driver import Driver, json_call, spell, xml_call  # noqa: E402

Json = dict[str, Any]
ROUNDS = 5


def record(required: int, **properties: Json) -> Json:
    names = list(properties)[:required]
    return {"type": "object", "properties": properties, "required": names, "additionalProperties": False}


TEXT: Json = {"type": "string"}
COUNT: Json = {"type": "integer", "exclusiveMinimum": 0, "maximum": 9007199254740991}
TASK = record(2, content={"type": "string", "minLength": 1}, status={"enum": ["pending", "active", "done"]})
TASKS = record(1, tasks={"type": "array", "items": TASK, "maxItems": 50})
KINDS = {
    "write": record(2, path=TEXT, content={"type": "string", "maxLength": 524288}),
    "read": record(1, path=TEXT, offset=COUNT, limit=COUNT),
    "shell": record(
        1,
        command=TEXT,
        title={"type": "string", "pattern": r"^[\s\S]{0,300}$"},
        timeout={"type": "number", "minimum": 0, "maximum": 600000},
        background={"type": "boolean"},
    ),
    "plan": TASKS,
    "fetch": record(2, url={"type": "string", "format": "uri"}, tag={"type": "string", "pattern": r"^\S+$"}),
}
TOOLS = [{"name": f"{name}{i or ''}", "parameters": KINDS[name]} for i in range(5) for name in KINDS]

STEPS = ["Read the parser", "Write a failing test for CRLF input", "Mend the lexer", "Update the manual"]
CALLS: dict[str, Json] = {
    "write": {"path": "/home/me/src/json.c", "content": (ROOT / "src/base/json.c").read_text()},
    "read": {"path": "/home/me/src/parser/lexer.c", "offset": 120, "limit": 80},
    "shell": {
        "command": 'grep -rn "TODO" src | sort | head -20',
        "title": "List the first twenty notes left in the source",
        "timeout": 120000,
        "background": False,
    },
    "plan": {"tasks": [{"content": step, "status": "pending"} for step in STEPS]},
    "fetch": {"url": "https://example.com/docs/guide/index.html?page=2#install", "tag": "install-guide"},
}


def report(label: str, rounds: list[list[float]]) -> list[float]:
    """Takes each token's median over the rounds."""
    times = [median(token) * 1e3 for token in zip(*rounds, strict=True)]
    print(f"| {label} | {len(times)} | {fmean(times):.3f} | {max(times):.2f} |")
    return times


def time_compiling(driver: Driver, label: str, tools: list[Json]) -> None:
    for form in ("xml", "json"):
        answers = [
            driver.ask_all([{"tools": tools, "form": form, "strict": True}] * 2) for _ in range(ROUNDS)
        ]
        if "error" in answers[0][0]:
            sys.exit(answers[0][0]["error"])
        cold, warm = (median(pair[i]["compile_seconds"] for pair in answers) * 1e3 for i in (0, 1))
        print(f"{len(tools)} {label} tools, {form}: {cold:.1f} ms to compile, {warm:.2f} ms from the cache")


def time_masks(driver: Driver) -> None:
    print("\n| Reply | Tokens | Mean, ms | Slowest, ms |\n|---|---|---|---|")
    everything: list[float] = []
    for form, write in (("xml", xml_call), ("json", json_call)):
        texts = [f"I will {name} it now.\n\n{write(name, arguments)}" for name, arguments in CALLS.items()]
        replays = driver.ask(tools=TOOLS, form=form, parallel=True, replays=texts * ROUNDS)["replays"]
        for i, name in enumerate(CALLS):
            everything += report(f"`{name}`, {form}", replays[i :: len(CALLS)])
    replays = driver.ask(answer=TASKS, replays=[spell(CALLS["plan"])] * ROUNDS)["replays"]
    everything += report("an answer in JSON", replays)
    report("all", [[time / 1e3 for time in everything]])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--tools", type=Path)
    parser.add_argument("--build", type=Path, default=ROOT / "build")
    options = parser.parse_args()
    driver = Driver(options.build, options.model)
    time_compiling(driver, "built-in", TOOLS)
    if options.tools:
        time_compiling(driver, "given", json.loads(options.tools.read_bytes()))
    time_masks(driver)


if __name__ == "__main__":
    main()
