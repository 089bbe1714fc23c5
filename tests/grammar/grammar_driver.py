"""The Python side of grammar_driver.c."""

import json
import subprocess
from pathlib import Path

TINY_PACK = Path(__file__).resolve().parent.parent / "fixtures/tiny-pack"


class Driver:
    def __init__(self, build, model=TINY_PACK):
        self.command = [Path(build) / "tests/grammar/grammar_driver", model, "<|im_end|>"]
        self.log = ""

    def ask_all(self, requests):
        """One answer for each request. The time limit only keeps a hang from stopping the suite."""
        lines = "".join(json.dumps(request, ensure_ascii=False) + "\n" for request in requests)
        result = subprocess.run(self.command, input=lines.encode(), capture_output=True, timeout=600)
        self.log = result.stderr.decode(errors="replace")
        assert result.returncode == 0, self.log
        answers = [json.loads(line.decode()) for line in result.stdout.splitlines()]
        assert len(answers) == len(requests)
        return answers

    def ask(self, **request):
        return self.ask_all([request])[0]

    def verdicts(self, texts, **request):
        answer = self.ask(texts=list(texts), **request)
        assert "error" not in answer, answer["error"]
        return dict(zip(texts, answer["verdicts"], strict=True))

    def accepted(self, texts, **request):
        """Those of the texts that are whole replies."""
        return [text for text, verdict in self.verdicts(texts, **request).items() if verdict == "whole"]


def spell(value):
    """JSON as a model writes it. Only a lone surrogate is escaped needlessly, since UTF-8 has none."""
    return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace").decode()


def xml_call(name, arguments):
    values = {key: value if isinstance(value, str) else spell(value) for key, value in arguments.items()}
    body = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{body}</function>\n</tool_call>"


def json_call(name, arguments):
    return f"<tool_call>\n{spell({'name': name, 'arguments': arguments})}\n</tool_call>"
