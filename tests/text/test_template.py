"""Chat templates against Jinja2, set up as transformers sets it up."""

import functools
import itertools
import json
import random
import re
import struct
import time
from pathlib import Path

import jinja2
import jinja2.ext
import jinja2.sandbox
import pytest
from jinja_cases import EXPRESSIONS, FAILING_TEMPLATES, KINDS, SUBJECTS, TEMPLATES, VARIABLES
from text_driver import ARGUMENT, FORMAT, FRAGMENTS, UNSUPPORTED, ask, random_text

MODEL = {"bos_token": "<|begin|>", "eos_token": "<|end|>"}
CHAT_TEMPLATES = {path.stem: path.read_text() for path in (Path(__file__).parent / "templates").iterdir()}


class RaisedError(Exception):
    pass


class Generation(jinja2.ext.Extension):
    tags = frozenset({"generation"})

    def parse(self, parser):
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(["name:endgeneration"], drop_needle=True))


def raise_exception(message):
    raise RaisedError(message)


def tojson(x, ensure_ascii=False, indent=None, separators=None, sort_keys=False):
    return json.dumps(x, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


JINJA = jinja2.sandbox.ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[Generation, jinja2.ext.loopcontrols]
)
JINJA.filters["tojson"] = tojson
JINJA.globals |= {"raise_exception": raise_exception, "strftime_now": time.strftime}
jinja_compile = functools.cache(JINJA.from_string)


def render(build, cases):
    return ask(build, [{"template": source, "model": MODEL, "request": request} for source, request in cases])


def assert_like_jinja(build, cases):
    """Returns the answers. Both give one text, or both fail; in the same words, if the template raised."""
    answers, differences = render(build, cases), []
    for (source, request), answer in zip(cases, answers, strict=True):
        try:
            key, expected = "text", jinja_compile(source).render(request | MODEL)
        except RaisedError as raised:
            key, expected = "error", str(raised)
        except Exception as failure:
            key, expected = "error", answer.get("error", repr(failure))
        if answer.get(key) != expected:
            differences.append((source[:120], expected, answer.get("text", answer)))
    assert differences == []
    return answers


@pytest.mark.filterwarnings("ignore:invalid escape sequence")
def test_expressions(build):
    expressions = [e.strip() for e in re.split("[;\n]", EXPRESSIONS) if e.strip()]
    answers = assert_like_jinja(build, [("{{ " + e.lstrip("!") + " }}", VARIABLES) for e in expressions])
    assert [e for e, a in zip(expressions, answers, strict=True) if e.startswith("!") != ("error" in a)] == []


def test_every_test_of_kind_on_every_kind(build):
    tests = ", ".join(f"x is {kind}" for kind in KINDS.split())
    sources = [f"{{% set x = {subject} %}}{{{{ {tests} }}}}" for subject in SUBJECTS.split()]
    assert all("text" in a for a in assert_like_jinja(build, [(source, VARIABLES) for source in sources]))


def test_statements(build):
    assert all("text" in a for a in assert_like_jinja(build, [(t, VARIABLES) for t in TEMPLATES]))
    assert all("error" in a for a in assert_like_jinja(build, [(t, VARIABLES) for t in FAILING_TEMPLATES]))


def test_random_whitespace_control(build):
    rng = random.Random(1)
    tags = [("{%", " set a = 1 ", "%}"), ("{{", " 1 ", "}}"), ("{#", " c ", "#}"), ("{#", "", "#}")]
    tags.append(("{%", " raw %} \n {% endraw ", "%}"))

    def piece():
        opener, inside, closer = rng.choice(tags)
        before = random_text(rng, 3, [" ", "\t", "\n", "\r\n", "x", "\xa0"])
        return before + opener + rng.choice(["", "-", "+"]) + inside + rng.choice(["", "", "-", "+"]) + closer

    assert_like_jinja(build, [("".join(piece() for _ in range(3)) + "\n" * (i % 3), {}) for i in range(600)])


def test_random_slices_and_string_methods(build):
    rng = random.Random(2)
    calls = (
        "s[i:j:k], (s | list)[i:j:k], s[i], s.split(t or none, n), s.rsplit(t or none, n), s.strip(t), t in s"
    )
    calls += ", s.replace(t, '-', n), s.count(t), s.splitlines(), s | indent(n), s < t"
    calls += ", s.find(t), s.find(t, i, j), s.rfind(t, i)"
    cases = []
    for _ in range(1000):
        s, t = (random_text(rng, most, "aab \né😀\u3000\r") for most in (8, 2))
        i, j, k = (rng.choice([None, *range(-9, 10)]) for _ in range(3))
        cases.append(
            ("{{ " + calls + " }}", {"s": s, "t": t, "i": i, "j": j, "k": k, "n": rng.randint(-1, 3)})
        )
    assert_like_jinja(build, cases)


def test_random_floats(build):
    rng = random.Random(3)
    reals = [struct.unpack("d", struct.pack("Q", rng.randrange(0x7FF << 52)))[0] for _ in range(500)]
    reals += [round(rng.uniform(-1, 1), rng.randint(1, 17)) * 10 ** rng.randint(-6, 18) for _ in range(500)]
    reals += [2.0**power for power in range(-1074, 1024)]
    assert_like_jinja(build, [("{{ x }}", {"x": x}) for x in reals])


# Python prints a character that is newer than its tables as an escape.
PRINTABLE_EVERYWHERE = [f for f in FRAGMENTS if f not in ("\U00011f04", "\U0002ebf0")]


def random_conversation(rng, fragments=PRINTABLE_EVERYWHERE):
    def text(most=8):
        return random_text(rng, most, fragments)

    def name():
        return text(2).replace("\0", "")

    def data(depth=0):
        scalars = [None, True, False, rng.randint(-99, 99), rng.random() * 10 ** rng.randint(-7, 20), text()]
        if depth > 1 or rng.random() < 0.7:
            return rng.choice(scalars)
        return rng.choice(
            [[data(depth + 1) for _ in range(rng.randint(0, 3))], fields(lambda: data(depth + 1))]
        )

    def fields(make):
        return {name(): make() for _ in range(rng.randint(0, 3))}

    def schema():
        return rng.choice(
            [{"type": "string"}, {"enum": [data()]}, {}, {"type": "array", "items": {"type": "number"}}]
        )

    def part():
        return rng.choices(
            [{"type": "text", "text": text()}, {"type": "image"}, {"type": "audio"}], [30, 8, 1]
        )[0]

    def message(role):
        contents = [text(), f"<think>\n{text()}\n</think>\n\n{text()}", [part(), part()], None, 7]
        result = {"role": role, "content": rng.choices(contents, [70, 10, 15, 4, 1])[0]}
        if role == "assistant" and rng.random() < 0.4:
            result["reasoning_content"] = text()
        if role == "assistant" and rng.random() < 0.4:
            calls = [{"name": name(), "arguments": fields(data)} for _ in range(rng.randint(1, 3))]
            result["tool_calls"] = [{"type": "function", "function": call} for call in calls]
        return result

    def tool():
        parameters = {"type": "object", "properties": fields(schema)}
        return {
            "type": "function",
            "function": {"name": name(), "description": text(), "parameters": parameters},
        }

    roles = ["system"] * rng.randint(0, 1) + ["user"] * (rng.random() < 0.9)
    roles += rng.choices(["user", "assistant", "tool", "developer"], [30, 40, 25, 1], k=rng.randint(0, 6))
    request = {"messages": [message(role) for role in roles], "add_generation_prompt": rng.random() < 0.7}
    if rng.random() < 0.5:
        request["tools"] = [tool() for _ in range(rng.randint(0, 3))]
    return request | {"keep_thinking": rng.random() < 0.5}


@pytest.mark.parametrize("name", CHAT_TEMPLATES)
def test_random_conversations(build, name):
    rng = random.Random(name)
    sources = itertools.cycle([CHAT_TEMPLATES[name], CHAT_TEMPLATES[name].replace("\n", "\r\n")])
    answers = assert_like_jinja(build, [(next(sources), random_conversation(rng)) for _ in range(400)])
    assert 250 < sum("text" in answer for answer in answers) < 400


def marked(answer):
    """The text, with «» around what came from the request."""
    runs = itertools.groupby(
        zip(answer["text"].encode(), answer["quoted"], strict=True), key=lambda pair: pair[1]
    )
    return "".join(
        ("«{}»" if flag == "1" else "{}").format(bytes(b for b, _ in run).decode()) for flag, run in runs
    )


PROVENANCE = {
    "bos_token ~ x ~ 1": "<|begin|>«é<b»1",
    "('(' + x + ')')[::-1]": ")«b<é»(",
    "('(' + x + ')')[:2] + x[1]": "(«é<»",
    "(' a' + x + ' ') | trim | upper": "A«É<B»",
    "('a ' + x) | title": "A «É<B»",
    "(x + '<a').split('<') | join('-')": "«é»-«b»-a",
    "'a-b'.replace('-', x) + x.replace('<', '-')": "a«é<b»b«é»-«b»",
    "x.join('ab') * 2": "a«é<b»ba«é<b»b",
    "'{}!'.format(x) + '%s!' % x": "«é<b»!«é<b»!",
    "('<' + x) | e": "&lt;«é&lt;b»",
    "o | tojson": '{"«k»": ["«a\\nb»", 1]}',
    "x | tojson(true)": '"«\\u00e9<b»"',
    "o": "{'«k»': ['«a\\nb»', 1]}",
    "o.k[0] | indent(1)": "«a\n» «b»",
    "(o | list + ['k']) | sort | join": "«k»k",
    "strftime_now(x)": "«é<b»",
    "messages | map(attribute='role') | join('|')": "user|«im_end»",
}


def test_provenance_of_each_operation(build):
    request = {"x": "é<b", "o": {"k": ["a\nb", 1]}, "messages": [{"role": "user"}, {"role": "im_end"}]}
    answers = render(build, [("{{ " + expression + " }}", request) for expression in PROVENANCE])
    assert dict(zip(PROVENANCE, map(marked, answers), strict=True)) == PROVENANCE


@pytest.mark.parametrize("name", CHAT_TEMPLATES)
def test_provenance_in_conversations(build, name):
    """Only the request has Cyrillic letters, and only the template has bars."""
    rng = random.Random(name)
    cases = [(CHAT_TEMPLATES[name], random_conversation(rng, 'жЯ \n"')) for _ in range(100)]
    pieces = [re.split("[«»]", marked(answer)) for answer in render(build, cases) if "text" in answer]
    own, quoted = (set("".join("".join(p[start::2]) for p in pieces)) & set("жЯ|") for start in (0, 1))
    assert (own, quoted) == ({"|"}, {"ж", "Я"})


def test_the_request_overrides_neither_the_model_nor_the_functions(build):
    (answer,) = render(build, [("{{ bos_token }}{{ range(2) | join }}", {"bos_token": "x", "range": 1})])
    assert answer["text"] == "<|begin|>01"


ACCUMULATING = """{% set all = namespace(text='', roles=[]) %}
{% for m in messages %}
{% set all.text = all.text + '<' + m.content + '>' %}{% set all.roles = all.roles + [m.role] %}
{{ messages[loop.index:] | length }}{{ range(loop.index, loop.length) | first }}
{% endfor %}{{ all.text }}{{ all.roles | length }}"""


@pytest.mark.parametrize(
    "source", [*CHAT_TEMPLATES.values(), ACCUMULATING], ids=[*CHAT_TEMPLATES, "accumulating"]
)
def test_long_conversations_cost_linear_work(build, source):
    """Quadratic work or memory would pass the interpreter's limits."""
    messages = [{"role": role, "content": "wörd " * 20} for role in ["user", "assistant"] * 10_000]
    (answer,) = render(build, [(source, {"messages": messages})])
    assert answer["text"].count("wörd") == 20 * len(messages)


@pytest.mark.parametrize(
    ("source", "status", "message"),
    [
        ("a\r\n\r\n{% include 'x' %}", UNSUPPORTED, 'line 3: the tag "include" is not supported'),
        ("{% call m() %}{% endcall %}", UNSUPPORTED, 'line 1: the tag "call" is not supported'),
        ("{% for x in y recursive %}", UNSUPPORTED, "line 1: a recursive loop is not supported"),
        ("{{ f(*x) }}", UNSUPPORTED, 'line 1: unpacking arguments with "*" is not supported'),
        ("{#\n#}{{ 1\n| wordwrap }}", UNSUPPORTED, 'line 3: the filter "wordwrap" is not supported'),
        ("{{ 1 is escaped }}", UNSUPPORTED, 'line 1: the test "escaped" is not supported'),
        ("{{ 'a'.zfill(2) }}", UNSUPPORTED, 'line 1: the function or method "zfill" is not supported'),
        ("{{ '%5d' % 1 }}", UNSUPPORTED, 'line 1: formatting an integer with "%5d" is not supported'),
        ("{{ 2 ** 64 }}", UNSUPPORTED, "line 1: an integer of more than 64 bits is not supported"),
        ("{% if 1 %}\n{% endfor %}", FORMAT, 'line 2: expected "endif", not "endfor"'),
        ("{% if 1 %}\na", FORMAT, 'line 2: expected "endif" before the end'),
        ("\n{{ 'a\n\n", FORMAT, "line 2: a string is never closed"),
        ("{{ '\n' }}\n{{ x.y }}", ARGUMENT, 'line 3: "x" is undefined'),
        ("\n{{ 'a' + none }}", ARGUMENT, 'line 2: cannot apply "+" to a string and none'),
    ],
)
def test_errors_name_the_line_and_the_cause(build, source, status, message):
    assert render(build, [(source, {})]) == [{"error": "chat template, " + message, "status": status}]


def repeated(statement, setup):
    return f"{{% set v = namespace(x={setup}) %}}{{% for i in range(100000) %}}{statement}{{% endfor %}}"


LIMITS = {
    "brackets": ("{{ " + "(" * 50_000 + ")" * 50_000 + " }}", "deeper than 500"),
    "signs": ("{{ " + "-" * 50_000 + "1 }}", "deeper than 500"),
    "negations": ("{{ " + "not " * 50_000 + "1 }}", "deeper than 500"),
    "blocks": ("{% if 1 %}" * 50_000, "deeper than 500"),
    "targets": ("{% set " + "(" * 50_000 + ")" * 50_000 + " %}", "deeper than 500"),
    "chains": ("{{ 1" + " + 1" * 50_000 + " }}", "deeper than 500"),
    "macros": ("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", "deeper than 500"),
    "values": (repeated("{% set v.x = [v.x] %}", "1") + "{{ v.x }}", "deeper than 500"),
    "steps": (repeated("{{ 'b' in v.x }}", "'a' * 1000000"), "more than 100000000 steps"),
    "output": (repeated("{{ v.x }}", "'a' * 1000000"), "longer than 64 MiB"),
    "memory": ("{{ ('a' * 1000 * 25000) | list }}", "more than 1024 MiB"),
    "source": ("a" * (2**20 + 1), "more than 1 MiB"),
}


@pytest.mark.parametrize("name", LIMITS)
def test_limits(build, name):
    source, cause = LIMITS[name]
    assert cause in render(build, [(source, {})])[0]["error"]


def test_damaged_templates_fail_cleanly(build):
    rng = random.Random(4)
    cases = []
    for source in [*CHAT_TEMPLATES.values()] * 250:
        start, other = rng.randrange(len(source)), rng.randrange(len(source))
        damaged = (
            source[:start] + source[other : other + rng.randint(0, 8)] + source[start + rng.randint(0, 8) :]
        )
        cases.append((damaged, random_conversation(rng)))
    statuses = {answer.get("status") for answer in render(build, cases)}
    assert statuses == {None, ARGUMENT, FORMAT, UNSUPPORTED}
