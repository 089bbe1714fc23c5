#!/usr/bin/env python3
"""Times a server as its clients see it: the prefix cache, stalls during a long prefill, and many streams.

    bench/serving.py build/mach-serve MODEL [-- FLAGS FOR THE SERVER]

It starts the server itself, twice, on a free loopback port and with a disk cache in a temporary folder. The
`mach` beside the server gives the figure that the streams are compared with.
"""

import argparse
import http.client
import itertools
import json
import math
import os
import random
import re
import selectors
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

PATIENCE = 3600  # seconds for one request
TURNS = 5
TURN_TOKENS = 50
PLAIN_TOKENS = range(100, 700)  # ids that any tokenizer has
WORDS = (
    "the",
    "of",
    "and",
    "to",
    "in",
    "is",
    "that",
    "for",
    "it",
    "with",
    "as",
    "on",
    "be",
    "at",
    "by",
    "not",
)

Messages = list[dict[str, str]]
rng = random.Random(1)


@dataclass
class Server:
    port: int
    pid: int
    tokens_a_word: float = 1

    def request(self, path: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        connection.request("POST" if body else "GET", path, json.dumps(body) if body else None)
        response = connection.getresponse()
        reply: dict[str, Any] = json.load(response)
        connection.close()
        if response.status != 200:
            sys.exit(f"{path}: {reply['error']['message']}")
        return reply

    def message(self, role: str, tokens: int) -> dict[str, str]:
        return {"role": role, "content": " ".join(rng.choices(WORDS, k=round(tokens / self.tokens_a_word)))}

    def first_token(self, messages: Messages) -> tuple[float, int, int]:
        """The seconds until a whole reply of one token has come, and the prompt's and the cached tokens."""
        start = time.perf_counter()
        usage = self.request("/v1/chat/completions", {"messages": messages, "max_tokens": 1})["usage"]
        seconds = time.perf_counter() - start
        return seconds, usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]

    def next_turn(self, messages: Messages) -> tuple[float, int, int]:
        messages += [self.message("assistant", TURN_TOKENS), self.message("user", TURN_TOKENS)]
        return self.first_token(messages)


@contextmanager
def serving(command: list[str]) -> Iterator[Server]:
    """A server that is warmed up."""
    with subprocess.Popen([*command, "--port", "0"], stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr
        start, log = time.perf_counter(), ""
        while not (ready := re.search(r"^serving .* on http://127.0.0.1:(\d+)/", log, re.MULTILINE)):
            log += process.stderr.readline() or sys.exit(f"{log}The server did not start.")
        print(f"ready after {time.perf_counter() - start:.1f} s", flush=True)
        reader = threading.Thread(target=show_trouble, args=[process.stderr])
        reader.start()
        try:
            server = Server(int(ready[1]), process.pid)
            _, tokens, _ = server.first_token([server.message("user", 500)])
            server.tokens_a_word = (tokens - server.first_token([server.message("user", 1)])[1]) / 499
            yield server
        finally:
            start = time.perf_counter()
            process.terminate()
            reader.join()
            print(
                f"stopped after {time.perf_counter() - start:.1f} s, with status {process.wait()}", flush=True
            )


def show_trouble(log: Iterator[str]) -> None:
    for line in log:
        if line.startswith(("warning", "error")):
            print(line, end="", file=sys.stderr)


@dataclass
class Stream:
    """A streamed completion, read without parsing so that one thread keeps up with many."""

    connection: socket.socket
    times: list[float] = field(default_factory=list)  # of its tokens
    unread: bytes = b""

    @classmethod
    def open(cls, server: Server, prompt: int, tokens: int) -> "Stream":
        fields = {"max_tokens": tokens, "stream": True, "ignore_eos": True, "return_token_ids": True}
        body = json.dumps({"prompt": rng.choices(PLAIN_TOKENS, k=prompt)} | fields)
        connection = socket.create_connection(("127.0.0.1", server.port), timeout=PATIENCE)
        head = f"POST /v1/completions HTTP/1.0\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
        connection.sendall((head + body).encode())
        return cls(connection)

    def read(self) -> bool:
        """Returns whether it goes on."""
        data = self.connection.recv(1 << 16)
        events, _, self.unread = (self.unread + data).rpartition(b"\n\n")
        self.times += [time.perf_counter()] * len(re.findall(rb'"token_ids":\[\d', events))
        if not data and not self.times:
            sys.exit(f"a stream failed: {self.unread.decode()}")
        return bool(data)


def report(label: str, seconds: float, prompt: int, cached: int) -> None:
    print(
        f"first token, {label}: {seconds * 1e3:.1f} ms, with {cached} of {prompt} tokens cached", flush=True
    )


def time_turns(server: Server, tokens: int) -> Messages:
    messages = [server.message("system", tokens), server.message("user", TURN_TOKENS)]
    report("cold", *server.first_token(messages))
    turns = sorted(server.next_turn(messages) for _ in range(TURNS))
    report(f"from memory, median of {TURNS} turns", *turns[TURNS // 2])
    report("from memory, slowest turn", *turns[-1])
    report("from memory, the same request again", *server.first_token(messages))
    return messages


def time_stall(server: Server, tokens: int) -> None:
    stream = Stream.open(server, 16, 1 << 20)
    while len(stream.times) < 8:
        stream.read()
    body = {"prompt": rng.choices(PLAIN_TOKENS, k=tokens), "max_tokens": 1}
    with ThreadPoolExecutor(1) as pool, stream.connection:
        start, prefill = time.perf_counter(), pool.submit(server.request, "/v1/completions", body)
        while not prefill.done() or len(stream.times) == 8:
            if not stream.read():
                sys.exit("the stream filled the context before the prefill ended; raise --context")
        prefill.result()
        seconds = time.perf_counter() - start
    gaps = [after - before for before, after in itertools.pairwise(stream.times[7:])]
    print(
        f"a stream during a prefill of {tokens} tokens in {seconds:.2f} s: "
        f"longest gap {max(gaps) * 1e3:.1f} ms, median {statistics.median(gaps) * 1e3:.1f} ms",
        flush=True,
    )


def run_streams(server: Server, count: int, prompt: int, tokens: int) -> list[list[float]]:
    """When each stream's tokens came."""
    streams = [Stream.open(server, prompt, 1 + tokens) for _ in range(count)]
    with selectors.DefaultSelector() as selector:
        for stream in streams:
            selector.register(stream.connection, selectors.EVENT_READ, stream)
        while selector.get_map():
            for key, _ in selector.select():
                if not key.data.read():
                    selector.unregister(key.fileobj)
                    key.data.connection.close()
    return [stream.times for stream in streams]


def rate(streams: list[list[float]]) -> float:
    """Tokens a second of all streams together, from when each has its first, as `mach bench` counts."""
    start, end = max(times[0] for times in streams), max(times[-1] for times in streams)
    if end == start:
        print("the last stream came in one piece, so it has no rate; raise --generate", file=sys.stderr)
        return math.nan
    return sum(moment > start for times in streams for moment in times) / (end - start)


def leave_page_cache(folder: Path) -> None:
    for file in folder.glob("*/*.kv"):
        with file.open("rb") as opened:
            os.fsync(opened)
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("server", type=Path, help="the mach-serve program")
    parser.add_argument("model")
    parser.add_argument("flags", nargs="*", help="for the server and for `mach bench`")
    parser.add_argument("--cached", type=int, default=20000, help="tokens of each conversation")
    parser.add_argument("--prefill", type=int, default=30000, help="tokens of the prompt that a stream meets")
    parser.add_argument("--streams", type=int, default=16)
    parser.add_argument("--prompt", type=int, default=128, help="tokens of each stream's prompt")
    parser.add_argument("--generate", type=int, default=256, help="tokens that each stream decodes")
    return parser.parse_intermixed_args()


def main() -> None:
    o = parse_arguments()
    with tempfile.TemporaryDirectory() as folder:
        command = [str(o.server.resolve()), o.model, *o.flags, "--disk-kv-dir", folder]
        with serving(command) as server:
            run_streams(server, o.streams, o.prompt, 8)
            served = rate(run_streams(server, o.streams, o.prompt, o.generate))
            print(f"{o.streams} streams over HTTP: {served:.1f} tokens/s", flush=True)
            time_stall(server, o.prefill)
            chats = [time_turns(server, o.cached) for _ in range(2)]
        with serving(command) as server:
            report("from disk, files in the page cache", *server.next_turn(chats[0]))
            if hasattr(os, "posix_fadvise"):
                leave_page_cache(Path(folder))
                report("from disk, files dropped from it", *server.next_turn(chats[1]))

    sizes = [f"--{name}={getattr(o, name)}" for name in ("streams", "prompt", "generate")]
    bench = [o.server.resolve().with_name("mach"), "bench", o.model, *o.flags, *sizes, "--json"]
    alone = json.loads(subprocess.run(bench, stdout=subprocess.PIPE, check=True).stdout)["decode_tok_s"]
    print(f"{o.streams} streams in mach bench: {alone:.1f} tokens/s, of which HTTP has {served / alone:.1%}")


if __name__ == "__main__":
    main()
