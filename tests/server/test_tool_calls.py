"""From scripted tokens to tool calls, in each dialect and both forms, with the grammar and without."""

import json
import random
import re

import pytest
from dialects import DIALECTS, Reply, assistant, chat, json_call, messages, tool, user, xml_call
from serving import CHAT, COMPLETIONS, END, END_THINK, HELLO, PACK, THINK, Server, encode, refusal

STRING, INTEGER = {"type": "string"}, {"type": "integer"}
CLOCK = tool("clock", "Tells the time.", properties={})
READ = tool("read", properties={"path": STRING, "offset": INTEGER, "limit": INTEGER}, required=["path"])
WRITE = tool("write", properties={"path": STRING, "text": STRING}, required=["path", "text"])
TOOLS = [CLOCK, READ, WRITE]
THOUGHT = ["Hm.\n", END_THINK, "\n\n"]

# What a string in the XML form cannot hold.
AMBIGUOUS = re.compile(r"\n</parameter>\s*\n<|</parameter>\s*(<parameter=|</function>|</tool_call>)")

every_dialect = pytest.mark.parametrize("dialect", DIALECTS, ids=repr)


@pytest.fixture(scope="module")
def servers(script, scripted):
    with (
        script.serve(model=script.json_model) as json_form,
        script.serve("--no-tool-grammar") as free_xml,
        script.serve("--no-tool-grammar", model=script.json_model) as free_json,
    ):
        yield {"xml": scripted, "json": json_form, "free xml": free_xml, "free json": free_json}


@pytest.fixture(params=["xml", "json", "free xml", "free json"])
def form(request, servers):
    """A server, and how its model writes a call."""
    return servers[request.param], json_call if "json" in request.param else xml_call


@pytest.fixture(params=["xml", "free xml"])
def xml(request, servers):
    return servers[request.param]


@every_dialect
def test_reasoning_text_and_two_calls(script, form, dialect):
    server, call = form
    script.say(*THOUGHT, "I'll look.\n\n", call("read", path="é 😀"), "\n", call("clock"), END)
    calls = [("read", {"path": "é 😀"}), ("clock", {})]
    assert dialect.ask(server, tools=TOOLS) == Reply("Hm.", "I'll look.", calls, "tool_calls")
    assert dialect.ask(server, tools=TOOLS, parallel=False).calls == calls[:1]


def test_a_calls_first_delta_and_its_streamed_arguments(script, form):
    server, call = form
    text = "a line\n" * 20
    script.say(*THOUGHT, call("write", path="a", text=text), END)
    chunks = server.stream(CHAT, messages=HELLO, tools=TOOLS)
    first, *rest = (each for chunk in chunks for each in chunk["choices"][0]["delta"].get("tool_calls", []))
    assert (first["index"], first["type"], first["function"]["name"]) == (0, "function", "write") and first[
        "id"
    ]
    assert all(set(each) == {"index", "function"} and set(each["function"]) == {"arguments"} for each in rest)
    assert len(rest) > 20 and max(len(each["function"]["arguments"]) for each in rest) < 30
    assert server.post(CHAT, messages=HELLO, tools=TOOLS)["choices"][0]["message"]["content"] is None


@every_dialect
def test_a_call_that_writes_20_kb_streams_as_it_is_made(script, dialect):
    lines = 1000
    text = "the line of the file\n" * lines
    script.say(*THOUGHT, xml_call("write", path="a", text=text), END)
    with script.serve("--context", "32768") as server:
        assert dialect.ask(server, tools=TOOLS).calls == [("write", {"path": "a", "text": text})]
        events = dialect.post(server, tools=TOOLS, stream=True).data.split(b"\n\n")
    assert sum(b"\\\\n" in event for event in events) >= lines


def test_an_array_streams_too(script, scripted):
    edits = [{"old": f"line {i}"} for i in range(20)]
    script.say(*THOUGHT, xml_call("edit", edits=json.dumps(edits)), END)
    tools = [tool("edit", properties={"edits": {"type": "array"}})]
    assert chat.ask(scripted, tools=tools).calls == [("edit", {"edits": edits})]
    assert len(scripted.stream(CHAT, messages=HELLO, tools=tools)) > 60


@every_dialect
def test_a_call_inside_the_think_block(script, form, dialect):
    server, call = form
    script.say("I need the time.\n", call("clock"), END)
    assert dialect.ask(server, tools=TOOLS) == Reply("I need the time.", "", [("clock", {})], "tool_calls")


def test_talk_of_a_call_is_no_call(script, form):
    server, call = form
    talk = f"I could write {call('clock')} here.\n<tool_call> opens one."
    script.say(talk, END_THINK, "\n\nIt starts with <tool_call>, after <think>.", END)
    assert chat.ask(server, tools=TOOLS) == Reply(talk, "It starts with <tool_call>, after <think>.")


def test_the_schema_decides_the_types(script, xml):
    properties = {"a": {"$ref": "#/$defs/point"}, "b": {"anyOf": [INTEGER, {"type": "null"}]}, "c": STRING}
    tools = [tool("f", properties=properties, **{"$defs": {"point": {"type": "object"}}})]
    for text, b in ('{"x":1}', 7), ("null", None), ("007", 7), ("true", 7):
        script.say(*THOUGHT, xml_call("f", a='{"x":1}', b=json.dumps(b), c=text), END)
        assert chat.ask(xml, tools=tools).calls == [("f", {"a": {"x": 1}, "b": b, "c": text})]


def test_parameters_come_in_any_order(script, form):
    server, call = form
    script.say(*THOUGHT, call("read", limit=5, offset=2, path="a"), END)
    ((_, arguments),) = chat.ask(server, tools=TOOLS).calls
    assert list(arguments.items()) == [("limit", 5), ("offset", 2), ("path", "a")]


def test_rendering_then_parsing_is_the_identity(script, form):
    server, _ = form
    rng = random.Random(20)
    atoms = ["\n", "\n", " ", "a", '"', "\\", "}", "é", "\t", "</parameter>", "</tool_call>", "<think>"]
    atoms += ["</think>", "<tool_call>", "</function>", "<parameter=path>", "</param", "7"]
    texts = ["    return 1\n", "", "\n", 's = "</parameter>"\n</tool_call>\n', "\r\n"]
    texts += ["".join(rng.choices(atoms, k=rng.randrange(8))) for _ in range(25)]
    opening = len(script.prompt(server, CHAT, messages=HELLO, tools=TOOLS))
    for text in texts:
        if AMBIGUOUS.search(f"\n{text}\n<"):
            continue
        arguments = {"text": text, "path": "a"}
        history = [*HELLO, assistant("", ("1", "write", json.dumps(arguments)), reasoning="Hm."), user("")]
        rendered = script.prompt(server, CHAT, messages=history, tools=TOOLS)[opening:]
        script.say(rendered[: rendered.index("<|im_end|>")], END)
        (call,) = server.post(CHAT, messages=HELLO, tools=TOOLS)["choices"][0]["message"]["tool_calls"]
        assert json.loads(call["function"]["arguments"]) == arguments


@every_dialect
@pytest.mark.parametrize("choice", ["required", "clock"])
def test_a_forced_call_follows_the_reasoning(script, servers, dialect, choice):
    script.say("Hm.", END_THINK, "Hello!", END)
    tools = [CLOCK] if choice == "required" else TOOLS
    for name in "xml", "json", "free xml":
        reply = dialect.ask(servers[name], tools=tools, choice=choice, parallel=choice != "required")
        assert reply == Reply("Hm.", "", [("clock", {})], "tool_calls")


@every_dialect
def test_tool_choice_none_and_unknown(script, scripted, dialect):
    script.say(*THOUGHT, xml_call("clock"), END)
    reply = dialect.ask(scripted, tools=TOOLS, choice="none", max_tokens=40)
    assert not reply.calls and "<tool_call>" not in reply.text
    for tools, choice in (TOOLS, "calendar"), ([], "required"):
        response = dialect.post(scripted, tools=tools, choice=choice)
        assert response.status == 400 and b"tool_choice" in response.data


def test_the_choice_leaves_the_prompt_alone(script, scripted):
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [READ]}}
    choices = ["auto", "none", "required", {"type": "function", "function": {"name": "read"}}, allowed]
    prompts = {script.prompt(scripted, CHAT, messages=HELLO, tools=TOOLS, tool_choice=c) for c in choices}
    assert len(prompts) == 1
    script.say(*THOUGHT, xml_call("clock"), END)
    assert (
        chat.ask(scripted, tools=TOOLS, extra={"tool_choice": allowed}, max_tokens=40).calls[0][0] == "read"
    )


def test_a_reply_that_owes_a_call_cannot_end_in_its_reasoning(script, scripted):
    script.say("Hm.", END)
    assert chat.ask(scripted, tools=[CLOCK], choice="required") == Reply(
        "Hm.", "", [("clock", {})], "tool_calls"
    )


@every_dialect
def test_a_call_that_is_cut_short_says_so(script, form, dialect):
    server, call = form
    script.say(END_THINK, call("write", path="a", text="long " * 100), END)
    assert dialect.ask(server, tools=TOOLS, max_tokens=80) == Reply("", "", [("write", None)], "length")


def test_messages_never_shows_half_an_argument(script, form):
    server, call = form
    values = {"path": 'a"}', "size": 1234, "lines": ["x", "y"], "text": "z"}
    kinds = {"path": "string", "size": "integer", "lines": "array", "text": "string"}
    tools = [tool("save", properties={key: {"type": kind} for key, kind in kinds.items()})]
    said = values | {"lines": json.dumps(values["lines"])} if call is xml_call else values
    seen = set()
    for limit in range(12, len(script.say(END_THINK, call("save", **said), END))):
        body = messages.body(HELLO, tools=tools, max_tokens=limit) | {"model": "any"}
        whole, streamed = (
            [b.input for b in m.content if b.type == "tool_use"] for m in messages.send(server, body)
        )
        assert whole == streamed
        for given in whole:
            assert given == dict(list(values.items())[: len(given)])
            seen.add(len(given))
    assert seen == {0, 1, 2, 3, 4}


def test_free_calls_are_read_as_well_as_they_can_be(script, servers):
    def said(name, *pieces):
        script.say(*pieces, END)
        return chat.ask(servers[name], tools=TOOLS)

    called = Reply("", "", [("read", {"path": "a"})], "tool_calls")
    body = "<function=read>\n<parameter=path>\na\n</parameter>\n"
    assert said("free xml", END_THINK, f"<tool_call>\n{body}</function>") == called
    assert said("free xml", END_THINK, f"<tool_call>\n\n {body}<noise>\n</tool_call>") == called
    assert said("free xml", f"<tool_call>\n{body}</function>\n</tool_call>\n", END_THINK) == called
    assert said("free xml", END_THINK, f"<tool_call>\n{body}") == Reply("", "", [("read", None)], "length")
    assert said("free xml", END_THINK, xml_call("other", on="a")).calls == [("other", {"on": "a"})]
    assert said("free xml", END_THINK, xml_call("clock"), "\nDone.").text == "Done."
    for text in (
        '{"arguments": {"path": "a"}, "name": "read"}',
        r'{"name":"read","arguments":"{\"path\":\"a\"}"}',
    ):
        assert said("free json", END_THINK, f"<tool_call>\n{text}\n</tool_call>") == called
    for name in "free xml", "free json":
        assert said(name, END_THINK, "a\n<tool_call>\nb") == Reply("", "a\n<tool_call>\nb")
        assert said(name, "a\n<tool_call>\nb", END_THINK, "c") == Reply("a\n<tool_call>\nb", "c")


def test_any_soup_of_tags_streams_to_the_whole_reply(script, form):
    server, call = form
    rng = random.Random(18)
    atoms = ["<tool_call>\n", "</tool_call>", "<function=read>\n", "</function>\n", "<parameter=path>\n"]
    atoms += [
        "\n</parameter>\n",
        '{"name": "read", "arguments": {',
        '"path": "',
        '"',
        "}",
        "\n",
        "a",
        END_THINK,
    ]
    atoms += [call("read", path="a"), encode("😀")[0]]
    finished = 0
    for _ in range(25):
        script.say(*rng.choices(atoms, k=10), END)
        request = {"messages": HELLO, "tools": [READ], "max_tokens": 200}
        (whole,) = server.post(CHAT, **request)["choices"]
        chunks = server.stream(CHAT, **request)
        deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
        said, calls = whole["message"], whole["message"].get("tool_calls", [])
        for name in "reasoning_content", "content":
            assert "".join(delta.get(name) or "" for delta in deltas) == (said.get(name) or "")
        streamed = [each for delta in deltas for each in delta.get("tool_calls", [])]
        for i, each in enumerate(calls):
            arguments = "".join(part["function"]["arguments"] for part in streamed if part["index"] == i)
            assert arguments == each["function"]["arguments"]
        finished += whole["finish_reason"] == "tool_calls"
    assert finished


RUN = tool("run", properties={"command": STRING | {"minLength": 1}, "cwd": STRING, "jobs": INTEGER})


def letters(text):
    """Its tokens, one for each character."""
    return [token for character in text for token in encode(character)]


CLOSERS = [
    "</parameter>",
    "</parameter>\n",
    "</parameter> \n",
    "</parameter>\n\t ",
    "\n</parameter>",
    "\n</parameter>\r\n\n\n",
    "\n  </parameter>\n  ",
]


@every_dialect
@pytest.mark.parametrize("closer", CLOSERS)
def test_a_value_ends_where_the_next_tag_follows_its_closer(script, xml, dialect, closer):
    values = {"command": "make clean", "jobs": 2, "cwd": "build"}
    slipped = xml_call("run", **values).replace("\n</parameter>\n", closer)
    script.say(*THOUGHT, *letters(slipped + "\n" + slipped.replace("</function>\n", "")), END)
    assert dialect.ask(xml, tools=[RUN], max_tokens=999) == Reply(
        "Hm.", "", [("run", values)] * 2, "tool_calls"
    )


@pytest.mark.parametrize("blanks", [" " * 200, "\n " * 100], ids=["spaces", "lines"])
def test_any_number_of_blanks_may_follow_a_strings_closer(script, xml, blanks):
    values = {"command": "make", "cwd": "build"}
    script.say(*THOUGHT, xml_call("run", **values).replace("\n</parameter>\n", "</parameter>" + blanks), END)
    assert chat.ask(xml, tools=[RUN], max_tokens=999).calls == [("run", values)]


@every_dialect
@pytest.mark.parametrize("blanks", ["", " ", "\n\n  "])
def test_any_blanks_may_part_a_calls_closing_tags(script, xml, dialect, blanks):
    slipped = xml_call("run", command="ls").replace("</function>\n", "</function>" + blanks)
    script.say(*THOUGHT, *letters(slipped), END)
    assert dialect.ask(xml, tools=[RUN], max_tokens=999) == Reply(
        "Hm.", "", [("run", {"command": "ls"})], "tool_calls"
    )


@pytest.mark.parametrize(
    "text",
    [
        "a</parameter>b",
        "a</parameter>\n<b>",
        "a\n</parameter>\nb",
        "a</parameter>",
        "a</parameter> </parameter>\n  ",
        '<f>\n  <parameter name="a">\n  </parameter>\n  <parameter name="b"></parameter></f>',
    ],
)
def test_a_closer_in_the_middle_of_a_value_stays_text(script, xml, text):
    script.say(*THOUGHT, xml_call("run", command=text), END)
    assert chat.ask(xml, tools=[RUN], max_tokens=999).calls == [("run", {"command": text})]


QUOTED = xml_call("read", path="é", limit=2)


@pytest.mark.parametrize(
    "text",
    [
        '<parameters>\n<parameter name="a">\n1\n</parameter>\n<parameter>\n</parameter>\n</parameters>',
        "<parameter>é\n</parameter>\n<b>",
        '<parameter name="a"/>',
        "<parameter=a>\n</function>\n</tool_call>\n  <parameter=b>\n  </function> </tool_call>",
        'OPEN = "<function=", "<parameter="',
        f"A call:\n\n{QUOTED}\n\nAnd two:\n{QUOTED}\n{QUOTED}",
        QUOTED.replace("\n", "\n    "),
        QUOTED.replace("\n", ""),
        QUOTED.removesuffix("\n</function>\n</tool_call>"),
    ],
)
def test_a_file_may_hold_tags_that_it_opens_itself(script, xml, text):
    for values in {"path": "a", "text": text}, {"text": text, "path": "a"}:
        script.say(*THOUGHT, xml_call("write", **values), END)
        assert chat.ask(xml, tools=[WRITE], max_tokens=999).calls == [("write", values)]


@every_dialect
@pytest.mark.parametrize("closer", [*CLOSERS[:3], "\n</parameter>", "\n  </parameter>\n"])
def test_a_wrong_tag_after_a_slipped_closer_still_ends_the_value(script, scripted, dialect, closer):
    """The model closes too early and then opens one parameter too many, and writes what it may after each."""
    said = f"<tool_call>\n<function=write>\n<parameter=text>\nhi{closer}</function>\n"
    said += f"<parameter=path>\na{closer}<parameter=\n</function>\n</tool_call>"
    script.say(END_THINK, said, END)
    reply = dialect.ask(scripted, tools=[WRITE], max_tokens=999)
    assert reply == Reply("", "", [("write", {"text": "hi", "path": "a"})], "tool_calls")


def test_a_call_may_be_closed_twice_after_a_slipped_closer(script, scripted):
    said = "<tool_call>\n<function=read>\n<parameter=path>\na</parameter>\n</function>\n</function>\n"
    script.say(END_THINK, said, said, END)
    assert chat.ask(scripted, tools=[READ]) == Reply("", "", [("read", {"path": "a"})] * 2, "tool_calls")


@pytest.mark.parametrize("schema", [{"type": "array"}, {}], ids=["array", "any"])
def test_tags_inside_a_json_string_stay_text(script, xml, schema):
    lines = ['"</parameter><parameter=b>', "</parameter> </function>", "\\"]
    pattern = "[\"']"  # a bare string, in which a quote opens nothing
    said = xml_call("f", a=json.dumps(lines), b=pattern).replace("\n</parameter>\n", "</parameter>")
    script.say(*THOUGHT, *letters(said), END)
    tools = [tool("f", properties={"a": schema, "b": STRING})]
    assert chat.ask(xml, tools=tools, max_tokens=999).calls == [("f", {"a": lines, "b": pattern})]


@every_dialect
@pytest.mark.parametrize("opening", ["<tool_call>\n", "<tool_call>", ""])
def test_a_free_call_that_is_never_closed_ends_at_the_next(script, servers, dialect, opening):
    first = xml_call("run", command="ls").removesuffix("</function>\n</tool_call>")
    script.say(END_THINK, first, xml_call("run", command="pwd").replace("<tool_call>\n", opening), END)
    calls = [("run", {"command": "ls"}), ("run", {"command": "pwd"})]
    assert dialect.ask(servers["free xml"], tools=[RUN]) == Reply("", "", calls, "tool_calls")


def test_a_free_call_may_lack_the_newlines_after_its_tags(script, servers):
    script.say(END_THINK, "<function=run><parameter=command>ls</parameter>\n</function>", END)
    assert chat.ask(servers["free xml"], tools=[RUN]).calls == [("run", {"command": "ls"})]


@every_dialect
@pytest.mark.parametrize("opening", ["", "<tool_call>", "<tool_call> "])
def test_a_call_whose_opening_slips(script, form, dialect, opening):
    server, call = form
    if call is json_call and not opening:
        opening = "<tool_call>"
    slipped = call("read", path="a").replace("<tool_call>\n", opening)
    if not opening:
        slipped = slipped.removesuffix("\n</tool_call>")
    calls = [("read", {"path": "a"})]
    script.say(*THOUGHT, "Look.\n", slipped, "\n", *letters(slipped), END)
    assert dialect.ask(server, tools=TOOLS, max_tokens=999) == Reply("Hm.", "Look.", calls * 2, "tool_calls")
    script.say("Hm.\n", slipped, END)
    assert dialect.ask(server, tools=TOOLS, max_tokens=999) == Reply("Hm.", "", calls, "tool_calls")


def test_a_slip_is_text_unless_it_starts_a_line_and_names_a_tool(script, xml):
    text = "Write <function=read>\n<function=reader>\n<function=rea>\n<tool_call><function=x>\n<function=read"
    script.say(*THOUGHT, text, END)
    assert chat.ask(xml, tools=TOOLS) == Reply("Hm.", text)


def test_a_slipped_call_is_held_to_its_schema(script, scripted):
    script.say(*THOUGHT, "<function=read>\n", "</function>", END)
    assert chat.ask(scripted, tools=[READ], max_tokens=60).finish == "length"  # it owes `path`


@every_dialect
@pytest.mark.parametrize("tools", [[], TOOLS], ids=["plain", "tools"])
def test_an_end_inside_the_think_block_closes_it(script, scripted, dialect, tools):
    script.say("Hm.", END, "Yes.", END)
    assert dialect.ask(scripted, tools=tools) == Reply("Hm.", "Yes.")
    script.say("Hm.", END)
    assert dialect.ask(scripted, tools=tools).text


@every_dialect
@pytest.mark.parametrize("tools", [[], TOOLS], ids=["plain", "tools"])
@pytest.mark.parametrize(("stop", "text"), [("<|im_start|>", "a\n"), ("\n<|im_start|>user", "a")])
def test_a_control_token_that_a_stop_string_spells(script, scripted, dialect, tools, stop, text):
    script.say(*THOUGHT, "a\n<|im_start|>user\nb", END)
    assert dialect.ask(scripted, tools=tools, extra={"stop": [stop]}) == Reply("Hm.", text)


def test_a_stop_string_inside_a_control_token_is_no_match(script, scripted):
    script.say(*THOUGHT, "a<|im_start|>b", END)
    assert chat.ask(scripted, stop=["start", "|>"]).text == "ab"
    assert chat.ask(scripted, stop=["<|"]).text == "a"


def test_stop_strings_do_not_look_into_calls(script, form):
    server, call = form
    script.say(*THOUGHT, "E", call("read", path="END"), END)
    reply = chat.ask(server, tools=TOOLS, stop=["END", "E<"])
    assert reply == Reply("Hm.", "E", [("read", {"path": "END"})], "tool_calls")


def test_a_template_without_tools_gets_them_in_its_text(script):
    history = [*HELLO, assistant("", ("1", "clock", "{}")), {"role": "tool", "content": "noon"}]
    with script.serve(model=script.plain_model) as server:
        prompt = script.prompt(server, CHAT, messages=history, tools=TOOLS)
        assert "Tells the time." in prompt and f"assistant\n{json_call('clock')}<|im_end|>" in prompt
        assert "user\n<tool_response>\nnoon\n</tool_response><|im_end|>" in prompt
        script.say(*(token for byte in json_call("read", path="a") for token in encode(byte)), END)
        assert messages.ask(server, tools=TOOLS).calls == [("read", {"path": "a"})]


ANSWER = {"type": "object", "properties": {"n": INTEGER}, "required": ["n"], "additionalProperties": False}


@every_dialect
def test_a_schema_rules_the_answer_and_not_the_reasoning(script, scripted, dialect):
    script.say("6 times 7 is 42.\n", END_THINK, '\n\n{"n": 42}', END)
    assert dialect.ask(scripted, schema=ANSWER) == Reply("6 times 7 is 42.", '{"n": 42}')
    script.say(*THOUGHT, xml_call("clock"), END)
    assert dialect.ask(scripted, schema=ANSWER, tools=TOOLS).calls == [("clock", {})]


def test_a_model_may_open_its_think_block_before_a_schema(script, scripted):
    script.say(THINK, *THOUGHT, '{"n": 1}', END)
    switches = {"chat_template_kwargs": {"model_decides": True}}
    assert chat.ask(scripted, schema=ANSWER, extra=switches) == Reply("Hm.", '{"n": 1}')


@pytest.fixture(scope="module")
def tiny(build):
    """Random weights, on the quickest back end."""
    with Server(
        build / "mach-serve", PACK, "--device", "cpu", "--threads", "1", "--context", "1024"
    ) as server:
        yield server


def test_blanks_in_json_are_bounded(tiny):
    blanks = {str(token): 100 for text in (" ", "\n", "\t", "  ", "\n\n") for token in encode(text)}
    schema = {"type": "object", "properties": {"a": {"type": "boolean"}}, "additionalProperties": False}
    reply = chat.ask(tiny, schema=schema | {"required": ["a"]}, logit_bias=blanks, seed=1, thinking=False)
    assert reply.finish == "stop" and json.loads(reply.text)["a"] in (True, False) and reply.text[-1] == "}"


def test_random_weights_make_valid_calls_in_every_choice(tiny):
    tools = [tool("set", properties={"on": {"type": "boolean"}}, required=["on"], additionalProperties=False)]
    request = {"tool_choice": "required", "parallel_tool_calls": False, "n": 3, "seed": 1, "temperature": 2}
    choices = tiny.post(CHAT, messages=HELLO, tools=tools, **request, thinking_budget=2)["choices"]
    calls = [call for choice in choices for call in choice["message"]["tool_calls"]]
    assert len({call["id"] for call in calls}) == 3
    assert all(json.loads(call["function"]["arguments"]) in ({"on": True}, {"on": False}) for call in calls)


@every_dialect
def test_the_schemas_that_agents_send(script, scripted, dialect):
    properties = {
        "text": {"type": "string", "maxLength": 524288},
        "count": {"type": "integer", "maximum": 9007199254740991},
        "none": {"type": "object", "properties": {}},
        "word": {"type": "string", "pattern": r"\S"},
        "digits": {"type": "string", "pattern": r"^\d+$"},
        "name": {"type": "string", "pattern": "^(?!-).+$"},
    }
    script.say(*THOUGHT, xml_call("f", digits=12, name="a"), END)
    assert dialect.ask(scripted, tools=[tool("f", properties=properties)]).calls == [
        ("f", {"digits": "12", "name": "a"})
    ]


@every_dialect
def test_strict_refuses_by_name_what_is_otherwise_loosened(script, scripted, dialect):
    properties = {"twice": {"type": "string", "pattern": rf"^({dialect!r}.)\1$"}}
    response = dialect.post(scripted, tools=[tool("echo", strict=True, properties=properties)])
    message = json.loads(response.data)["error"]["message"]
    assert response.status == 400 and all(word in message for word in ("echo", "twice", "pattern"))
    since = len(scripted.log)
    script.say(END)
    assert dialect.post(scripted, tools=[tool("echo", properties=properties)]).status == 200
    scripted.wait_for("pattern", since)


def test_limits_on_tools(scripted):
    def param(tools):
        return refusal(scripted.request("POST", CHAT, {"messages": HELLO, "tools": tools}))["param"]

    assert param([tool(f"t{i}") for i in range(1025)]) == "tools[1024].function.name"
    assert param([CLOCK, CLOCK]) == "tools[1].function.name"
    for name in "", "a>b", "a\nb", 'a"', "a" * 257:
        assert param([tool(name)]) == "tools[0].function.name"
    assert param([{"type": "local_shell"}]) == "tools[0].type"
    assert param([{"type": "function", "function": {"name": "a", "parameters": "{}"}}]).endswith("parameters")


@pytest.mark.parametrize("ending", ["end token", "stop string", "only call", "only call, with no grammar"])
def test_however_a_reply_ends_the_step_after_it_leaves_its_state_to_the_cache(script, ending):
    fields = {"stop": "look"} if ending == "stop string" else {"parallel_tool_calls": ending == "end token"}
    with script.serve("--target-only", *["--no-tool-grammar"] * ("grammar" in ending)) as server:
        script.say(*THOUGHT, "I'll look.\n\n", xml_call("clock"), END)
        first = server.post(CHAT, messages=HELLO, tools=TOOLS, return_token_ids=True, **fields)
        tokens = first["prompt_token_ids"] + first["choices"][0]["token_ids"]
        usage = server.post(COMPLETIONS, prompt=tokens + encode("\n"), max_tokens=1)["usage"]
        assert usage["prompt_tokens_details"]["cached_tokens"] == len(tokens) - 1
        chained = json.loads(server.request("GET", "/v1/stats").data)["chained_steps"]
        assert (chained > 0) == (ending != "stop string")
