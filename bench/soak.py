#!/usr/bin/env python3
"""Soaks a server in mixed traffic, and fails on a wrong reply or on growing memory, threads or descriptors.

    bench/soak.py build/mach-serve MODEL [--minutes 20] [-- FLAGS FOR THE SERVER]

It starts the server itself, on a free loopback port, and reads its figures from /proc. The right replies come
from a first server that has no cache and answers one request at a time. The second has caches small enough to
evict all the time, in memory and on disk.
"""

import argparse
import http.client
import json
import os
import random
import re
import socket
import statistics
import struct
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from serving import WORDS, Server, serving

CLIENTS = 6
QUESTIONS = 160
LONG_QUESTIONS = 12
ROUNDS = 20  # between which the server is idle, and is measured
PATIENCE = 120  # seconds for one reply
MEMORY_GROWTH = 0.03  # the most that counts as flat, from the second quarter of the run to the last

Json = dict[str, Any]


@dataclass
class Dialect:
    path: str
    body: Callable[[list[Json]], Json]
    whole: Callable[[Json], str]
    piece: Callable[[Json], str]  # of one event of a stream


def texts(parts: list[Json]) -> str:
    return "".join(part.get("text", "") for part in parts)


DIALECTS = [
    Dialect(
        "/v1/chat/completions",
        lambda messages: {"messages": messages, "max_tokens": 12},
        lambda reply: reply["choices"][0]["message"]["content"] or "",
        lambda event: "".join(choice["delta"].get("content") or "" for choice in event["choices"]),
    ),
    Dialect(
        "/v1/completions",
        lambda messages: {"prompt": " ".join(message["content"] for message in messages), "max_tokens": 12},
        lambda reply: texts(reply["choices"]),
        lambda event: texts(event["choices"]),
    ),
    Dialect(
        "/v1/responses",
        lambda messages: {"input": messages, "max_output_tokens": 16},
        lambda reply: "".join(
            texts(item["content"]) for item in reply["output"] if item["type"] == "message"
        ),
        lambda event: event["delta"] if event["type"] == "response.output_text.delta" else "",
    ),
    Dialect(
        "/v1/messages",
        lambda messages: {"messages": messages, "max_tokens": 12},
        lambda reply: texts(reply["content"]),
        lambda event: texts([event.get("delta", {})]),
    ),
]


@dataclass
class Question:
    dialect: Dialect
    body: Json
    answer: str = ""


def invent(rng: random.Random) -> Question:
    """A conversation that begins with one of a few preambles, and sometimes has a schema of its own."""

    def words(source: random.Random, count: int) -> str:
        return " ".join(source.choices(WORDS, k=count))

    messages = [{"role": "user", "content": words(random.Random(rng.randrange(6)), 150)}]
    for _ in range(rng.randrange(3)):
        messages += [{"role": role, "content": words(rng, 20)} for role in ("assistant", "user")]
    dialect = rng.choice(DIALECTS)
    body = dialect.body(messages) | {"seed": rng.randrange(1 << 30)}
    if dialect is DIALECTS[0] and rng.random() < 0.5:
        schema = {"type": "string", "pattern": f"^[a-f]{{3}}{rng.randrange(1 << 30)}$"}
        body["response_format"] = {"type": "json_schema", "json_schema": {"name": "code", "schema": schema}}
    return Question(dialect, body)


def invent_long(rng: random.Random) -> Question:
    """Its reply is several times what a narrow connection holds, so the server must wait for its reader."""
    body = {"messages": [{"role": "user", "content": rng.choice(WORDS)}], "seed": rng.randrange(1 << 30)}
    more = {"max_tokens": 400, "ignore_eos": True, "logprobs": True, "top_logprobs": 20}
    return Question(DIALECTS[0], body | more)


def connect(server: Server, narrow: bool) -> closing[http.client.HTTPConnection]:
    """The kernel sizes the server's buffer by the segment, and on loopback would give it megabytes."""
    connection = http.client.HTTPConnection("127.0.0.1", server.port)
    connection.sock = socket.socket()
    connection.sock.settimeout(PATIENCE)
    if narrow:
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 536)
    connection.sock.connect(("127.0.0.1", server.port))
    return closing(connection)


def ask(server: Server, question: Question, stream: bool, pause: float = 0) -> str:
    with connect(server, narrow=pause > 0) as connection:
        connection.request("POST", question.dialect.path, json.dumps(question.body | {"stream": stream}))
        response, data = connection.getresponse(), b""
        while piece := response.read(100_000 if pause else None):
            data += piece
            time.sleep(pause)
    assert response.status == 200, data
    if not stream:
        return question.dialect.whole(json.loads(data))
    return "".join(
        question.dialect.piece(json.loads(line)) for line in re.findall(rb"(?m)^data: ({.*)", data)
    )


def raw(path: str, body: bytes) -> bytes:
    return f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body


@dataclass
class Client:
    server: Server
    questions: list[Question]
    long_questions: list[Question]
    rng: random.Random

    def expect(self, question: Question, stream: bool, pause: float = 0) -> None:
        answer = ask(self.server, question, stream, pause)
        assert answer == question.answer, f"{answer!r} instead of {question.answer!r} for {question.body}"

    def whole(self) -> None:
        self.expect(self.rng.choice(self.questions), stream=False)

    def streamed(self) -> None:
        self.expect(self.rng.choice(self.questions), stream=True)

    def slow_reader(self) -> None:
        self.expect(self.rng.choice(self.long_questions), stream=True, pause=0.5)

    def novel(self) -> None:
        """What no cache has seen, and then the same again."""
        question = invent(self.rng)
        question.answer = ask(self.server, question, stream=False)
        self.expect(question, stream=True)

    def hang_up(self) -> None:
        """During the request, before the reply or within it; politely or with a reset."""
        question = self.rng.choice(self.questions)
        body = question.body | {"stream": self.rng.random() < 0.7, "ignore_eos": True}
        body |= {key: 1000 for key in body if key.startswith("max_")}
        request = raw(question.dialect.path, json.dumps(body).encode())
        with socket.create_connection(("127.0.0.1", self.server.port), PATIENCE) as connection:
            connection.sendall(request[: self.rng.choice([None, None, self.rng.randrange(len(request))])])
            time.sleep(self.rng.choice([0, 0.02, 0.2]))
            if self.rng.random() < 0.5:
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))

    def malformed(self) -> None:
        question = self.rng.choice(self.questions)
        good, path = json.dumps(question.body).encode(), question.dialect.path
        request = self.rng.choice(
            [
                raw(path, good[: self.rng.randrange(len(good))]),
                raw(path, self.rng.randbytes(2000)),
                raw(path, b"[" * 5000),
                raw(path, json.dumps(dict.fromkeys(question.body, True)).encode()),
                raw(path + "/nowhere", good),
                raw(path, good).replace(b"Content-Length: ", b"Content-Length: 99999999"),
                raw(path, good).replace(b"Content-Length: ", b"Content-Length: x"),
            ]
        )
        with socket.create_connection(("127.0.0.1", self.server.port), PATIENCE) as connection:
            connection.sendall(request)
            status = connection.recv(12, socket.MSG_WAITALL)
        assert status.startswith(b"HTTP/1.1 4"), f"{status!r} for {request[:200]!r}"

    def run(self, until: float, pause: float) -> Counter[str]:
        acts = [self.whole, self.streamed, self.slow_reader, self.novel, self.hang_up, self.malformed]
        done: Counter[str] = Counter()
        while time.monotonic() < until:
            act = self.rng.choice(acts)
            act()
            done[act.__name__] += 1
            time.sleep(self.rng.uniform(0, 2 * pause))
        return done


@dataclass
class Sample:
    megabytes: float
    threads: int
    descriptors: int


def measure(server: Server) -> Sample:
    """Once every connection has ended."""
    time.sleep(2)
    process = Path(f"/proc/{server.pid}")
    status = dict(line.split(":", 1) for line in (process / "status").read_text().splitlines())
    resident = int(status["VmRSS"].split()[0]) * 1024
    return Sample(resident / 1e6, int(status["Threads"]), len(os.listdir(process / "fd")))


def soak(server: Server, clients: list[Client], minutes: float, pause: float) -> list[Sample]:
    done: Counter[str] = Counter()
    samples = []
    print("round        MB  threads  descriptors  exchanges")
    with ThreadPoolExecutor(CLIENTS) as pool:
        for index in range(ROUNDS):
            until = time.monotonic() + minutes * 60 / ROUNDS
            for running in [pool.submit(client.run, until, pause) for client in clients]:
                done += running.result()
            samples.append(s := measure(server))
            print(
                f"{index + 1:5} {s.megabytes:9.1f} {s.threads:8} {s.descriptors:12} {done.total():10}",
                flush=True,
            )
    stats = server.request("/v1/stats")
    assert stats["queue"]["running"] == stats["queue"]["waiting"] == 0, "a reply outlived its client"
    print(f"no wrong reply in {dict(done)}\ncache: {stats['cache']}")
    return samples


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("command", nargs="+", help="the server, its model and, after --, its flags")
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--pause", type=float, default=0.3, help="a client's mean seconds between requests")
    options = parser.parse_intermixed_args()

    rng = random.Random(1)
    questions = [invent(rng) for _ in range(QUESTIONS)]
    long_questions = [invent_long(rng) for _ in range(LONG_QUESTIONS)]
    with serving([*options.command, "--no-prefix-cache"]) as server:
        for question in questions + long_questions:
            question.answer = ask(server, question, stream=False)
    assert len({question.answer for question in questions}) > QUESTIONS / 2, "the replies are too much alike"

    with tempfile.TemporaryDirectory() as folder:
        caches = ["--prefix-cache-max-gb=0.02", f"--disk-kv-dir={folder}", "--disk-kv-budget-gb=0.05"]
        with serving([*options.command, *caches]) as server:
            clients = [
                Client(server, questions, long_questions, random.Random(f"client {i}"))
                for i in range(CLIENTS)
            ]
            samples = soak(server, clients, options.minutes, options.pause)

    early, late = samples[ROUNDS // 4 : ROUNDS // 2], samples[-ROUNDS // 4 :]
    for figure, growth in ("megabytes", MEMORY_GROWTH), ("threads", 0), ("descriptors", 0):
        before, after = (statistics.median(getattr(s, figure) for s in part) for part in (early, late))
        print(f"{figure}: {before:g} in the second quarter, {after:g} in the last")
        if after > before * (1 + growth):
            sys.exit(f"The server's {figure} grew.")


if __name__ == "__main__":
    main()
