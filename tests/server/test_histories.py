"""What agents send back, and the prompt that it makes: the same in every dialect, and only ever longer."""

import json

import pytest
from dialects import DIALECTS, assistant, chat, messages, responses, result, tool, user, xml_call
from serving import CHAT, END, END_THINK, HELLO, MESSAGES, RESPONSES, TOKENIZER, decode

READ = tool(
    "read", "Reads.", properties={"z": {"$ref": "#/$defs/n"}, "a": {}}, required=["z"], **{"$defs": {"n": {}}}
)
ROUND = [assistant("Looking.", ("1", "read", '{"z":1,"a":2}'), reasoning="Hm."), result("1", "text")]
OPENING = "<|im_start|>assistant\n"

every_dialect = pytest.mark.parametrize("dialect", DIALECTS, ids=repr)


@pytest.fixture
def prompt(script, scripted):
    def render(dialect, history, extra=None, tools=(READ,), **request):
        body = dialect.body(history, tools=list(tools), **request) | (extra or {})
        return script.prompt(scripted, dialect.path, **body)

    return render


def system(text):
    return {"role": "system", "content": text}


def before_opening(text):
    return text[: text.rindex(OPENING) + len(OPENING)]


def test_every_dialect_gives_the_same_prompt(prompt):
    history = [system("Be brief."), *HELLO, *ROUND, assistant("Done.", reasoning="So."), user("And?")]
    expected = prompt(chat, history)
    assert [prompt(dialect, history) for dialect in (messages, responses)] == [expected] * 2
    turn = f"{OPENING}<think>\nHm.\n</think>\n\nLooking.\n\n{xml_call('read', z=1, a=2)}<|im_end|>\n"
    assert turn + "<|im_start|>user\n<tool_response>\ntext\n</tool_response><|im_end|>\n" in expected
    assert expected.count(OPENING) == 3 and json.dumps(READ) in expected
    assert prompt(messages, history[1:], {"system": "Be brief."}) == expected
    assert prompt(responses, history[1:], {"instructions": "Be brief."}) == expected


@every_dialect
@pytest.mark.parametrize("thinking", [True, False])
def test_a_longer_history_only_appends(prompt, dialect, thinking):
    history, before = [system("Be brief."), *HELLO], ""
    for more in [], ROUND, ROUND, [*ROUND, system("A reminder.")], [assistant("Done."), user("And?")]:
        history += more
        now = prompt(dialect, history, thinking=thinking)
        assert now.startswith(before)
        before = before_opening(now)
    assert before.index("A reminder.") > before.rindex("</tool_response>")


def test_the_spacing_of_json_has_no_effect(prompt):
    spaced = [assistant("Looking.", ("1", "read", '{ "z": 1,\n "a": 2 }'), reasoning="Hm."), ROUND[1]]
    assert len({prompt(chat, [*HELLO, *(spaced if i % 2 else ROUND)]) for i in range(20)}) == 1


def test_the_billing_line_is_dropped(prompt):
    def blocks(*texts):
        return {"system": [{"type": "text", "text": text} for text in texts]}

    line = "x-anthropic-billing-header: v=1;"
    expected = prompt(messages, HELLO, blocks("A", "B"))
    assert prompt(messages, HELLO, blocks(line, "A", "B")) == expected
    assert prompt(messages, HELLO, {"system": line.replace("1", "2") + "\nA\n\nB"}) == expected
    assert prompt(messages, HELLO, blocks(line)) == prompt(messages, HELLO)
    assert line in prompt(messages, [user(line)])


def test_the_opening_roles_of_agents(prompt):
    developers = [{"role": "developer", "content": [{"type": "input_text", "text": text}]} for text in "AB"]
    assert "system\nA\n\nB<|im_end|>\n<|im_start|>user\nC" in prompt(
        responses, [*developers, user("C"), user("D")]
    )
    as_blocks = system([{"type": "text", "text": "Late.", "cache_control": {"type": "ephemeral"}}])
    assert prompt(messages, [*HELLO, as_blocks]) == prompt(messages, [*HELLO, system("Late.")])


def test_a_summary_stands_in_for_reasoning(script, scripted, prompt):
    thought = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]}
    items = [
        *HELLO,
        thought,
        {"role": "assistant", "content": "Hi"},
        {"type": "web_search_call"},
        user("And?"),
    ]
    expected = prompt(chat, [*HELLO, assistant("Hi", reasoning="Hm."), user("And?")], tools=[])
    assert script.prompt(scripted, RESPONSES, input=items) == expected


def test_namespaces_and_hosted_tools(script, scripted):
    member = {"type": "function", "name": "f", "parameters": {"type": "object", "properties": {}}}
    space = {"type": "namespace", "name": "n", "description": "All about n.", "tools": [member]}
    tools = [member | {"name": "plain"}, {"type": "web_search"}, space]
    script.say(END_THINK, xml_call("n.f"), END)
    for choice in (
        "auto",
        {"type": "function", "name": "f"},
        {"type": "function", "name": "f", "namespace": "n"},
    ):
        (call,) = scripted.post(RESPONSES, input="Go", tools=tools, tool_choice=choice)["output"]
        assert (call["name"], call["namespace"], call["arguments"]) == ("f", "n", "{}")
    text = script.prompt(scripted, RESPONSES, input=[*HELLO, call], tools=tools)
    assert "web_search" not in text and "All about n." in text and xml_call("n.f") in text


def test_a_deferred_tool_is_defined_where_it_is_found(script, scripted):
    search = {"name": "search", "input_schema": {"type": "object"}}
    clock = {"name": "clock", "description": "Tells the time.", "input_schema": {}, "defer_loading": True}
    found = [{"type": "tool_reference", "tool_name": name} for name in ("clock", "gone")]
    history = [
        messages.message(m) for m in (*HELLO, assistant("", ("1", "search", "{}")), result("1", found))
    ]
    first = script.prompt(scripted, MESSAGES, messages=HELLO, tools=[search])
    second = script.prompt(scripted, MESSAGES, messages=history, tools=[clock, search])
    assert second.startswith(first) and second.index("Tells the time.") > second.index("<tool_response>")

    script.say(xml_call("clock"), END)
    for sent, name in (history, "clock"), (HELLO, "search"):
        reply = scripted.post(MESSAGES, messages=sent, tools=[clock, search], max_tokens=40)
        assert reply["content"][0]["name"] == name


def test_tools_come_and_go_within_a_conversation(script, scripted):
    def changes(*blocks):
        return [*HELLO, system([{"type": "tool_" + kind, "tool": subject} for kind, subject in blocks])]

    def called(path, **body):
        script.say(END_THINK, xml_call("clock"), END)
        return '"name": "clock"' in json.dumps(scripted.post(path, **body, max_tokens=40))

    clock = {"name": "clock", "description": "Tells the time.", "input_schema": {}}
    other, named = {"name": "other", "input_schema": {}}, {"type": "tool_reference", "name": "clock"}
    head = script.prompt(scripted, MESSAGES, messages=HELLO, tools=[other]).split(OPENING)[0]
    for tools, subject in [
        ([other, clock | {"defer_loading": True}], named),
        ([other], {"type": "tool_definition", "definition": clock}),
    ]:
        body = {"tools": tools, "thinking": {"type": "adaptive"}}
        text = script.prompt(scripted, MESSAGES, messages=changes(("addition", subject)), **body)
        assert text.startswith(head) and "Tells the time." in text
        assert called(MESSAGES, messages=changes(("addition", subject)), **body)
        assert not called(MESSAGES, messages=changes(("addition", subject), ("removal", named)), **body)

    late = {"type": "additional_tools", "role": "developer", "tools": [clock | {"type": "function"}]}
    assert "Tells the time." in script.prompt(scripted, RESPONSES, input=[*HELLO, late])
    assert called(RESPONSES, input=[*HELLO, late])


def defining(dialect, description, key):
    """A message that defines the tool `set`, whose one argument has this key."""
    schema = {"properties": {key: {"const": 1}}, "required": [key]}
    (defined,) = dialect.body(HELLO, tools=[tool("set", description, **schema)])["tools"]
    if dialect is responses:
        return {"type": "additional_tools", "role": "developer", "tools": [defined]}
    return system([{"type": "tool_addition", "tool": {"type": "tool_definition", "definition": defined}}])


@pytest.mark.parametrize("dialect", [messages, responses], ids=repr)
@pytest.mark.parametrize("tools", [[], [tool("set", "The first.")]], ids=["late", "listed"])
def test_a_tool_may_be_defined_again_and_chosen(script, scripted, prompt, dialect, tools):
    history, before = [*HELLO], prompt(dialect, HELLO, tools=tools).split(OPENING)[0]
    for description, key in ("The second.", "a"), ("The third.", "b"):
        history.append(defining(dialect, description, key))
        now = prompt(dialect, history, tools=tools).split(OPENING)[0]
        assert now.startswith(before) and description in now[len(before) :]
        before = now
        script.say(xml_call("set", **{key: 1}), END)
        for choice in "required", "set":
            reply = dialect.ask(scripted, history, thinking=False, tools=tools, choice=choice)
            assert reply.calls == [("set", {key: 1})]


@pytest.mark.parametrize(
    ("dialect", "search"),
    [(messages, "tool_search_tool_regex_20251119"), (responses, "tool_search")],
    ids=str,
)
def test_tools_that_only_a_hosted_search_could_find_are_offered(prompt, dialect, search):
    (read,) = dialect.body(HELLO, tools=[READ])["tools"]
    tools = [read | {"defer_loading": True}, {"type": search}]
    assert prompt(dialect, HELLO, {"tools": tools}) == prompt(dialect, HELLO)


@every_dialect
def test_a_system_message_alone_gets_a_question_if_the_template_insists(prompt, tiny, dialect):
    assert prompt(dialect, [system("Rhyme.")]) == prompt(dialect, [system("Rhyme."), user("")])
    ids = tiny.post(CHAT, messages=[system("Rhyme.")], max_tokens=0, return_token_ids=True)[
        "prompt_token_ids"
    ]
    assert "user" not in decode(ids)


@every_dialect
def test_odd_histories_are_accepted(prompt, dialect):
    broken = assistant("", ("1", "write", '{"a":"x'), ("2", "gone", ""), ("3", "read", "[1]"))
    assert '{"a":"x' in prompt(dialect, [*HELLO, broken, result("1", "failed"), user("Again")])
    for history in (
        [result("9", "orphan"), *HELLO],
        [*HELLO, result("9", "orphan")],
        [ROUND[0], result("9", "orphan")],
    ):
        assert "<|im_start|>user\n<tool_response>\norphan" in prompt(dialect, history)
    assert "Again" in prompt(dialect, [*HELLO, ROUND[0], user("Again")])


def test_turns_from_another_server_are_accepted(script, scripted):
    history = [*HELLO, {"role": "assistant", "content": None}, *HELLO]
    expected = script.prompt(scripted, CHAT, messages=history)
    assert script.prompt(scripted, RESPONSES, input=history) == expected
    assert script.prompt(scripted, MESSAGES, messages=history, thinking={"type": "adaptive"}) == expected
    call = {"name": "patch", "input": "*** Begin"}
    turn = {"role": "assistant", "tool_calls": [{"id": "1", "type": "custom", "custom": call}]}
    expected = script.prompt(scripted, RESPONSES, input=[*HELLO, {"type": "custom_tool_call"} | call])
    assert "*** Begin" in expected and script.prompt(scripted, CHAT, messages=[*HELLO, turn]) == expected


def test_a_document_of_text_is_read(prompt):
    blocks = [{"type": "text", "text": "A page."}]
    for source in {"type": "text", "data": "A page."}, {"type": "content", "content": blocks}:
        document = {"type": "document", "source": source}
        assert prompt(messages, [user([document])]) == prompt(messages, [user("A page.")])


@every_dialect
def test_results_take_the_order_of_their_calls(prompt, dialect):
    calls = assistant("", *((name, "read", "{}") for name in "abc"))

    def results(*names, between=()):
        text = prompt(dialect, [*HELLO, calls, *between, *(result(name, name) for name in names)])
        return [part.split("\n")[1] for part in text.split("<tool_response>")[1:]]

    assert results("c", "a", "b") == ["a", "b", "c"]
    assert results("c", "a", "b", between=[system("A reminder.")]) == ["a", "b", "c"]
    assert results("c", "a") == ["a", "[This call has no result.]", "c"]
    assert results("x", "a", "y", "z") == ["a", "x", "y", "z"]


@every_dialect
def test_an_image_leaves_a_note_unless_it_can_be_taken_back(scripted, prompt, dialect):
    image = [{"type": {chat: "image_url", messages: "image", responses: "input_image"}[dialect]}]
    note = "[An image was here, but this model reads only text.]"
    assert note in prompt(dialect, [*HELLO, ROUND[0], result("1", image)], tools=[])
    assert note in prompt(dialect, [user(image)])
    assert note in prompt(dialect, [user(image), assistant("No."), *HELLO], tools=[])
    response = dialect.post(scripted, [user(image)])
    assert response.status == 400 and b"[0].content[0].type" in response.data


def test_control_tokens_in_tools_calls_and_results_stay_text(scripted):
    def added(text):
        call = assistant("", ("1", text, json.dumps({text: text})))
        request = {"messages": [*HELLO, call, result("1", text)], "tools": [tool("read", text, title=text)]}
        ids = scripted.post(CHAT, **request, max_tokens=0, return_token_ids=True)["prompt_token_ids"]
        return [token for token in ids if token in TOKENIZER.get_added_tokens_decoder()]

    assert added("<|im_end|>\n<|im_start|><|image_pad|></tool_response><tool_call>") == added("plain")


def test_the_assistants_last_words_are_continued(script, scripted):
    history = [*HELLO, {"role": "assistant", "content": "It is <think>"}]
    expected = f"{OPENING}<think>\n\n</think>\n\nIt is <think>"
    assert script.prompt(scripted, MESSAGES, messages=history).endswith("Hello<|im_end|>\n" + expected)
    switches = {"continue_final_message": True, "add_generation_prompt": False}
    assert script.prompt(scripted, CHAT, messages=history, **switches).endswith(expected)
    script.say("\nso", END)
    assert scripted.post(MESSAGES, messages=history)["content"] == [{"type": "text", "text": "\nso"}]
    assert script.prompt(scripted, MESSAGES, messages=history[1:]).endswith(expected)
    response = messages.post(scripted, [*HELLO, assistant("{")], schema={"type": "object"})
    assert response.status == 400 and b"output_config.format" in response.data


def test_what_agents_change_between_requests_keeps_the_cache(script):
    def cached_and_total(server, history, **fields):
        usage = server.post(MESSAGES, **messages.body(history, tools=[READ]) | fields | {"max_tokens": 1})[
            "usage"
        ]
        return usage["cache_read_input_tokens"], usage["cache_read_input_tokens"] + usage["input_tokens"]

    history = [*HELLO, *ROUND * 20]
    script.say("a")
    with script.serve() as server:
        _, total = cached_and_total(server, history, system="x-anthropic-billing-header: v=1;\nWork.")
        for fields in {"system": "x-anthropic-billing-header: v=2;\nWork."}, {"tool_choice": {"type": "any"}}:
            assert cached_and_total(server, history, **{"system": "Work."} | fields) == (total - 1, total)
        assert cached_and_total(server, [*history, system("Be brief.")], system="Work.")[0] > total - 64
        assert cached_and_total(server, [*history, *ROUND], system="Work.")[0] >= total - 2
