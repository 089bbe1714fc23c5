"""Numbers against exact arithmetic, patterns against `re`, and the spelling of strings."""

import ipaddress
import json
import operator
import random
from datetime import date
from fractions import Fraction

import pytest
from grammar_driver import spell
from random_schemas import search

COMPARISONS = {
    "minimum": operator.ge,
    "maximum": operator.le,
    "exclusiveMinimum": operator.gt,
    "exclusiveMaximum": operator.lt,
    "multipleOf": lambda x, step: x % step == 0,
}


def random_number(rng, exponents=True):
    digits = "".join(rng.choices("0125", k=rng.randint(1, 3)))
    whole = rng.choice(["0", "1", "2", "5", "10", "12", "25", "120", "1000"])
    text = whole + rng.choice(["", "." + digits])
    if exponents and len(whole) == 1 and whole != "0" and rng.random() < 0.5:
        text += rng.choice(["e", "E+", "e-", "e-0"]) + rng.choice(["0", "1", "2", "3", "12"])
    return "-" + text if Fraction(text) and rng.random() < 0.3 else text


@pytest.mark.parametrize("keyword", COMPARISONS)
@pytest.mark.parametrize("negated", [False, True])
def test_numbers_are_compared_exactly(driver, keyword, negated):
    rng = random.Random(keyword)
    dividing = keyword == "multipleOf"
    operands = (
        ["1", "3", "10", "0.1", "0.25", "0.012", "1.5"]
        if dividing
        else [random_number(rng) for _ in range(30)]
    )
    texts = [*operands, *(random_number(rng, exponents=not dividing) for _ in range(300))]
    schemas = [{keyword: json.loads(operand)} for operand in operands]
    requests = [{"answer": {"not": s} if negated else s, "strict": True, "texts": texts} for s in schemas]
    for operand, answer in zip(operands, driver.ask_all(requests), strict=True):
        for text, verdict in zip(texts, answer["verdicts"], strict=True):
            expected = COMPARISONS[keyword](Fraction(text), Fraction(operand)) != negated
            assert (verdict == "whole") == expected, (operand, text)


def test_a_digit_that_leads_nowhere_is_refused_at_once(driver):
    verdicts = driver.verdicts(
        ["1", "2", "25", "26", "3", "-"], answer={"type": "integer", "minimum": 200, "maximum": 255}
    )
    assert [text for text, verdict in verdicts.items() if verdict == "start"] == ["2", "25"]


def test_a_number_does_not_round_onto_an_excluded_bound(driver):
    texts = ["0." + "9" * 15, "0." + "9" * 17]
    assert driver.accepted(texts, answer={"exclusiveMaximum": 1}) == texts[:1]


def test_a_multiple_does_not_round_to_another_number(driver):
    texts = ["892669971926485216860", "892669971926485216860.0"]
    assert driver.accepted(texts, answer={"multipleOf": 30}) == texts[:1]


def test_constants_keep_all_their_digits(driver):
    values = [3.141592653589793, 1e-30, 1e25, -9007199254740993, 18446744073709551615, 0.5, 0]
    texts = ["3.141592653589793", "1e-30", "1e25", "-9007199254740993", "18446744073709551615", "0.5", "0"]
    assert (
        driver.accepted([*texts, "3.14159265358979", "-9007199254740992"], answer={"enum": values}) == texts
    )


def random_pattern(rng, depth=2):
    if depth == 0 or rng.random() < 0.3:
        return rng.choice(
            ["a", "b", ".", r"\d", r"\W", r"\s", "[a-c]", "[^a1]", r"[\d-]", "é", r"\u00e9", r"\."]
        )
    parts = [random_pattern(rng, depth - 1) for _ in range(rng.randint(1, 3))]
    quantifier = rng.choice(["", "", "*", "+", "?", "+?", "{2}", "{1,2}", "{2,}"])
    return f"({rng.choice(['', '?:'])}{rng.choice(['', '|']).join(parts)}){quantifier}"


def test_patterns_match_as_ecma_says(driver):
    rng = random.Random(1)
    texts = sorted({"".join(rng.choices("aab1 .-é\n😀", k=rng.randint(0, 4))) for _ in range(300)})
    starts = ["", "^", "^", "^(?!a)", "^(?=.*1)", "(^|b)"]
    patterns = [
        rng.choice(starts) + random_pattern(rng) + rng.choice(["", "$", "$|^-"][: rng.randint(1, 2)])
        for _ in range(120)
    ]
    patterns += ["", "^$", "^a|b$", "^[ab]{1,3}$", "^.{2}$"]
    requests = [
        {"answer": {"pattern": p}, "strict": True, "texts": [spell(t) for t in texts]} for p in patterns
    ]
    for pattern, answer in zip(patterns, driver.ask_all(requests), strict=True):
        for text, verdict in zip(texts, answer["verdicts"], strict=True):
            assert (verdict == "whole") == bool(search(pattern, text)), (pattern, text)


def test_unicode_categories(driver):
    texts = ['"Éa"', '"Жж"', '"éa"', '"É1"']
    assert driver.accepted(texts, answer={"pattern": r"^\p{Lu}\P{N}$"}, strict=True) == texts[:2]


def test_a_pattern_and_a_length_leave_no_dead_end(driver):
    schema = {"pattern": "^(aaa|b{5})*c$", "minLength": 5, "maxLength": 8}
    verdicts = driver.verdicts(['"aaaa', '"b', '"c', '"aaac', '"aaab', '"aaaaaaa', '"bbbbba'], answer=schema)
    assert [text for text, verdict in verdicts.items() if verdict == "start"] == ['"aaaa', '"b']


def test_lengths_count_characters_however_they_are_written(driver):
    two = ['"😀é"', r'"\ud83d\uDE00\u00e9"', r'"\n\""', r'"\/\u0000"']
    others = [
        '"😀"',
        r'"\ud83d\ude00"',
        r'"\ud83dx"',
        r'"\ude00x"',
        r'"\ud83d\u0041"',
        r'"a\x"',
        '"a\n"',
        '"abc"',
    ]
    assert driver.accepted(two + others, answer={"minLength": 2, "maxLength": 2}) == two


def test_an_escape_is_not_begun_unless_it_can_end(driver):
    verdicts = driver.verdicts(['"\\', r'"\u00e', r'"\u01', r'"\ud8'], answer={"pattern": "^[à-ÿ]$"})
    assert list(verdicts.values()) == ["start", "start", "refused", "refused"]
    assert driver.verdicts(['"\\'], answer={"enum": ["é", "a"]}) == {'"\\': "refused"}


def parses(parse, text):
    try:
        return parse(text) is not None
    except ValueError:
        return False


def test_dates_follow_the_calendar(driver):
    days = [
        f"{y:04}-{m:02}-{d:02}"
        for y in (0, 1900, 2000, 2023, 2024)
        for m in range(14)
        for d in (0, 1, 28, 29, 30, 31, 32)
    ]
    valid = [spell(day) for day in days if parses(date.fromisoformat, day)]
    assert driver.accepted([spell(day) for day in days], answer={"format": "date"}) == valid


def test_ipv6_addresses(driver):
    rng = random.Random(2)
    groups = ["", "1", "ff", "a0B1", "0", "1.2.3.4"]
    texts = sorted(
        {":".join(rng.choices(groups, [4, 4, 4, 4, 4, 1], k=rng.randint(2, 10))) for _ in range(1000)}
    )
    valid = [spell(text) for text in texts if parses(ipaddress.IPv6Address, text)]
    assert len(valid) > 50
    assert driver.accepted([spell(text) for text in texts], answer={"format": "ipv6"}) == valid


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("date-time", "2024-02-29T23:59:59.5+01:00", "2024-02-29T23:59:59"),
        ("time", "08:30:00Z", "24:00:00Z"),
        ("duration", "P1Y2M3DT4H", "P1H"),
        ("email", "a.b+c@mail.example", "a..b@mail.example"),
        ("hostname", "www.my-site.example", "a" * 64 + ".example"),
        ("ipv4", "192.0.2.255", "192.0.2.256"),
        ("uri", "https://me@site.example:80/a%20b?q=1#top", "/a/b"),
        ("uri-reference", "../a/b?q", "a b"),
        ("uuid", "123e4567-e89b-12d3-a456-426614174000", "123e4567e89b12d3a456426614174000"),
        ("json-pointer", "/a~1b/0", "/a~2"),
        ("relative-json-pointer", "1/a", "01/a"),
    ],
)
def test_formats(driver, name, good, bad):
    assert driver.accepted([spell(good), spell(bad)], answer={"format": name}, strict=True) == [spell(good)]


def test_a_whole_constant_may_be_written_as_the_schema_has_it(driver):
    texts = ["2", "2.0", "2.5", "3", "3.0"]
    assert driver.accepted(texts, answer={"enum": [2.0, 2.5, 3]}) == texts[:4]
