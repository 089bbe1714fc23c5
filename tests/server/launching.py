"""Runs `mach launch` in a home of its own, on a loopback port of its own."""

import fcntl
import socket
import subprocess
import time

from serving import PATIENCE


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as holder:
        return holder.getsockname()[1]


class Launcher:
    def __init__(self, script, folder, search_path, patience=PATIENCE):
        self.script, self.patience, self.port = script, patience, free_port()
        self.home, self.work, temporary = (folder / name for name in ("a home", "work", "tmp"))
        for each in self.home, self.work, temporary:
            each.mkdir()
        kept = {name: value for name, value in script.env.items() if name.endswith("SAN_OPTIONS")}
        self.env = kept | {
            "PATH": search_path,
            "HOME": str(self.home),
            "TMPDIR": str(temporary),
            "MACH_TEST_SCRIPT": str(script.file),
            "MACH_DEVICE": "reference",
        }

    def start(self, agent, *arguments, flags=None):
        flags = ["--model", self.script.model] if flags is None else flags
        command = [self.script.program, "launch", agent, "--port", self.port, *flags, "--", *arguments]
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        return subprocess.Popen(list(map(str, command)), cwd=self.work, env=self.env, text=True, **pipes)

    def finish(self, process):
        try:
            out, err = process.communicate(timeout=self.patience)
        finally:
            process.kill()
        return subprocess.CompletedProcess(process.args, process.returncode, out, err)

    def run(self, agent, *arguments, flags=None):
        return self.finish(self.start(agent, *arguments, flags=flags))

    def wait_for(self, words):
        """The server's log file, once it holds these words."""
        file = self.home / f".cache/mach/server-{self.port}.log"
        deadline = time.monotonic() + self.patience
        while not file.exists() or words not in file.read_text():
            assert time.monotonic() < deadline, file.read_text()
            time.sleep(0.02)
        return file

    def log(self):
        """What the server logged, once it has stopped."""
        file = self.wait_for("stopping")
        with open(self.home / ".cache/mach/launch.lock", "r+") as locks:
            fcntl.lockf(locks, fcntl.LOCK_EX)  # which the server holds until it exits
        return file.read_text()
