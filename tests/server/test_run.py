"""`mach run`: with a prompt, on a pipe, and beside a server."""

import json
import re
import shutil
import signal
import subprocess

from serving import CHAT, PACK, PATIENCE, decode, encode, environment, pack_with

END, END_THINK = encode("<|im_end|></think>")


def run(*command, env=None, given=b""):
    command = [*map(str, command), "--device", "reference"]
    return subprocess.run(
        command, input=given, capture_output=True, timeout=PATIENCE, env=env or environment()
    )


def test_it_answers_as_the_server_does(build, tiny):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "a\nb"}]
    reply = tiny.post(CHAT, messages=messages, seed=4, top_k=5, max_tokens=10)["choices"][0]["message"][
        "content"
    ]
    command = [
        build / "mach",
        "run",
        PACK,
        "--system",
        "Be brief.",
        "--seed",
        4,
        "--top-k",
        5,
        "--max-tokens",
        10,
    ]
    for result in run(*command, "--prompt", "a\nb"), run(*command, given=b"\xef\xbb\xbfa\r\nb\r\n"):
        assert (result.returncode, result.stdout.decode().removesuffix("\n")) == (0, reply.removesuffix("\n"))
        assert b"cut off after 10 tokens" in result.stderr


def test_reasoning_stays_out_of_the_output(script):
    script.say("Hm.", END_THINK, "Yes.", END)
    command = [script.program, "run", script.model, "--prompt", "Well?"]
    result = run(*command, env=script.env)
    assert (result.returncode, result.stdout, result.stderr) == (0, b"Yes.\n", b"Hm.\n")
    assert run(*command, "--thinking", "off", env=script.env).stdout == b"Hm.</think>Yes.\n"


def test_a_base_model_continues_the_text(script, tmp_path):
    script.say("b", END)
    model = pack_with(tmp_path / "base", {"chat_template.jinja": ""})
    result = run(script.program, "run", model, env=script.env, given=b"a")
    assert (result.returncode, result.stdout) == (0, b"b\n") and b"no chat template" in result.stderr


def test_bad_input_gets_one_line(build):
    for given, cause in (
        (b"\n", b"--prompt"),
        ("a".encode("utf-16-le"), b"UTF-8"),
        (b"\1" * 100, b"--context"),
    ):
        result = run(build / "mach", "run", PACK, "--context", 64, given=given)
        assert result.returncode > 0 and cause in result.stderr and result.stderr.count(b"\n") == 1


def test_it_says_nothing_of_hardware_that_is_not_there(build):
    command = [build / "mach", "run", PACK, "Hi", "--max-tokens=1"]
    result = subprocess.run(command, input=b"", capture_output=True, timeout=PATIENCE, env=environment())
    assert result.returncode == 0
    assert not re.search(rb"no NVIDIA GPU|no Apple GPU|on a Mac", result.stderr)


def test_piped_text_joins_the_prompt(script, tmp_path):
    record = tmp_path / "record"
    script.say(END_THINK, END, record=str(record))
    for arguments, given, asked in [
        (["--prompt", "Which word?"], b"The word is elm.\r\n", "The word is elm.\n\nWhich word?"),
        (["-p", "Which word?"], "élan".encode("utf-16"), "élan\n\nWhich word?"),
        (["Which", "word?"], b"elm", "elm\n\nWhich word?"),
        (["- a list\n- of things"], b"", "- a list\n- of things"),
    ]:
        record.write_text("")
        assert (
            run(script.program, "run", script.model, *arguments, env=script.env, given=given).returncode == 0
        )
        assert f"user\n{asked}<|im_end|>" in decode(list(map(int, record.read_text().split())))
    assert b"not both" in run(script.program, "run", script.model, "a", "-p", "b").stderr


def test_a_raw_prompt_keeps_its_line_ends(script, tmp_path):
    record = tmp_path / "record"
    script.say(END, record=str(record))
    for arguments, expected in ([], "import os\n"), (["-p", "def"], "import os\ndef"):
        record.write_text("")
        run(
            script.program,
            "run",
            script.model,
            "--raw-prompt",
            *arguments,
            env=script.env,
            given=b"import os\n",
        )
        assert decode(list(map(int, record.read_text().split()))).startswith(expected)


def test_a_closed_input_is_an_empty_one(script):
    script.say(END_THINK, "Yes.", END)
    command = ["sh", "-c", 'exec "$@" 0>/dev/null', "-", script.program, "run", script.model, "Well?"]
    assert run(*command, env=script.env).stdout == b"Yes.\n"


def test_it_uses_a_running_server_of_the_model(script, tmp_path):
    script.say("Hm.", END_THINK, "Yes.", END)
    (tmp_path / "link").symlink_to(script.model)

    def ask(model, *flags, **variables):
        """The requests that the server has had, after one more answer."""
        env = script.env | {"http_proxy": f"http://127.0.0.1:{server.port}/"} | variables
        result = run(script.program, "run", model, "Well?", *flags, env=env)
        assert (result.returncode, result.stdout) == (0, b"Yes.\n"), result.stderr
        return json.loads(server.request("GET", "/v1/stats", headers={"x-api-key": "k"}).data)["requests"]

    with script.serve("--served-model-name", "other", "--context", 4096, "--api-key", "k") as server:
        assert ask(script.model, MACH_API_KEY="k") == 1
        assert ask(tmp_path / "link", "--context", "4k", MACH_API_KEY="k") == 2
        assert ask(script.model) == 2, "without the key it loads its own copy"
        assert ask(script.model, "--context", 512, MACH_API_KEY="k") == 2
        assert ask(script.json_model, MACH_API_KEY="k") == 2


def test_it_passes_over_a_server_with_other_files_or_without_images(script, tmp_path):
    script.say("Yes.", END)
    model = shutil.copytree(PACK.parent / "tiny-multimodal", tmp_path / "mine")

    def joins(*flags):
        result = run(script.program, "run", model, "Well?", *flags, env=script.env)
        assert result.stdout == b"Yes.\n", result.stderr
        return b"using the server" in result.stderr

    with script.serve("--no-images", model=model):
        assert joins() and not joins("--image", PACK.parent / "expected/image.png")
        shutil.copytree(model.rename(tmp_path / "old"), model)
        assert not joins()


def test_it_says_that_it_waits_for_a_suspended_server(script):
    script.say(END_THINK, "Yes.", END)
    with script.serve() as server:
        server.process.send_signal(signal.SIGSTOP)
        command = [script.program, "run", script.model, "Well?"]
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with subprocess.Popen(command, env=script.env, **pipes) as process:
            said = process.stderr.readline() + process.stderr.readline()
            server.process.send_signal(signal.SIGCONT)
            assert b"suspended" in said and process.communicate(timeout=PATIENCE)[0] == b"Yes.\n"


def test_a_server_that_stops_in_mid_reply_is_a_failure(script):
    script.say(END_THINK, "z", step_ms=20)
    with script.serve() as server:
        command = [script.program, "run", script.model, "Well?"]
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with subprocess.Popen(command, env=script.env, **pipes) as process:
            assert process.stdout.read(1) == b"z"
            server.process.kill()
            server.finish()
            assert b"lost the server" in process.communicate(timeout=PATIENCE)[1] and process.returncode == 1
