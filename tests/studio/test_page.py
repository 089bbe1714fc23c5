"""Studio's page in Chromium: the library, the server and the frame around them."""

import itertools
import json
import os
import re
import shutil
import signal
import socket
import sys
import time

import pytest
from browsing import (
    NARROW,
    box,
    button,
    copied_by,
    dialog,
    press,
    replies,
    say,
    second_tab,
    shoot,
    start,
    status,
    visit,
)
from mock_hub import MODEL
from playwright.sync_api import expect
from serving import END, END_THINK, FIXTURES, PACK, PATIENCE, pack_with
from supervising import Studio, hold_halfway, until

# The page comes first, so that it is still open when Studio quits and waits for it.
pytestmark = [pytest.mark.heavy, pytest.mark.usefixtures("page")]

LARGE_FILE = "packed/experts/L02.safetensors"


def entry(page, name):
    return page.get_by_role("listitem", name=name, exact=True)


def get(page, name):
    page.get_by_label("Repository").fill(name)
    page.get_by_label("Repository").press("Enter")


def test_an_address_of_another_revision_is_refused(studio, hub, page):
    page.goto(studio.address)
    get(page, f"{hub.url}/{MODEL}/tree/v2")
    expect(page.get_by_role("alert")).to_contain_text("revision v2")
    expect(page.get_by_text("Your library is empty")).to_be_visible()


def test_from_an_empty_library_to_a_chat_charts_and_a_crash(studio, hub, page):
    page.goto(studio.address)
    expect(page.get_by_text("Your library is empty")).to_be_visible()
    expect(page.get_by_label("SmolLM2-135M-Instruct")).to_contain_text("Fits the")
    assert "key" not in page.url
    shoot(page, "empty")

    go = hold_halfway(hub, LARGE_FILE)
    get(page, f"{hub.url}/{MODEL}/tree/main")
    model = entry(page, "model")
    expect(model).to_contain_text(re.compile(r"Downloading: .* of 6 MB"))
    shoot(page, "downloading")
    until(lambda: hub.ranges(LARGE_FILE))
    press(model, "Cancel")
    expect(button(model, "Resume")).to_be_visible()
    go.set()
    press(model, "Resume")
    expect(model).to_contain_text("Mach-1 pack")

    press(model, "Settings of model")
    expect(page.get_by_role("dialog")).to_contain_text("The model's whole context fits")
    page.get_by_label("Context").fill("96")
    shoot(page, "settings")
    press(page, "Save and start")
    expect(page.get_by_text("96 tokens of context")).to_be_visible()

    visit(page, "Chat")
    say(page, "Hello")
    expect(replies(page)).to_contain_text("tokens/s")
    visit(page, "Server")
    expect(page.get_by_label("Recent requests")).to_contain_text("/v1/chat/completions")
    chart = page.get_by_role("figure", name="Throughput")
    expect(chart).to_contain_text(re.compile(r"[1-9]\d* generated"))
    drawn = chart.locator("canvas").evaluate("canvas => canvas.toDataURL()")
    until(lambda: chart.locator("canvas").evaluate("canvas => canvas.toDataURL()") != drawn)
    expect(page.get_by_label("Where the model lies")).to_contain_text(
        re.compile(r"WeightsIn main memory.*MB")
    )
    assert "/v1/stats" not in page.get_by_role("group", name="Log").inner_text()

    os.kill(studio.server("running")["pid"], signal.SIGKILL)
    expect(page.get_by_role("alert")).to_contain_text("model stopped unexpectedly. It was ended by signal 9")
    expect(page.get_by_text("Nothing drafted")).to_be_hidden()
    shoot(page, "crash")
    press(page, "Restart")
    expect(page.get_by_text("96 tokens of context")).to_be_visible()

    page.goto(studio.address.partition("#")[0])
    press(page, "Hello")
    expect(replies(page)).to_be_visible()
    say(page, "Again")
    until(lambda: len(studio.said()) == 4)
    expect(button(page, "Retry")).to_be_enabled()

    page.keyboard.press("Alt+Shift+4")
    press(page, "curl")
    assert copied_by(button(page, "Copy the code")).startswith(f"curl {studio.server('running')['url']}/v1/")
    shoot(page, "connect")


def test_stop_holds_while_devices_are_probed(studio, page):
    studio.call("settings", folders=[str(FIXTURES / "tiny-pack")])
    page.goto(studio.address)
    expect(page.get_by_role("button", name="Start tiny-pack").last).to_be_visible()
    probes = []
    page.route("**/api/models/check", lambda route: probes.append(route))
    with page.expect_request("**/api/models/check"):
        visit(page, "Library")
    press(page, "Start")
    for _ in range(2):
        page.wait_for_event("response", lambda r: r.url.endswith("/api/state"))
    assert page.locator(".status").inner_text() == "Loading…"
    press(page, "Stop")
    probes[0].continue_()
    expect(page.locator(".status")).to_have_text("Stopped")
    page.wait_for_event("response", lambda r: r.url.endswith("/api/state"))
    assert studio.call("state")["server"]["model"] == ""


def test_the_page_words_the_servers_plans(studio, page):
    """For a model of the 35B's sizes, on made-up devices."""
    facts = {"architecture": "qwen3_5_moe", "packing": "Mach-1 pack", "draft": "owner/draft"}
    facts |= {"weight_bytes": 7.6e9, "max_context": 262144}
    devices = [
        {"name": "fast", "label": "Fast GPU", "gpu": True, "draft_pays": True},
        {"name": "slow", "label": "CPU", "gpu": False, "draft_pays": False},
    ]

    def plan(device, verdict, context=0):
        sizes = {"needed_bytes": 8.3e9, "free_bytes": 9e9, "context": context}
        return sizes | {
            "device": device,
            "verdict": verdict,
            "refusal": "it is too small",
            "uses_draft": False,
        }

    studio.call("settings", folders=["/large"], theme="dark")
    page.route("**/api/models/missing", lambda route: route.fulfill(json=[]))
    page.route("**/api/models/check", lambda route: route.fulfill(json=facts))
    page.route("**/api/devices", lambda route: route.fulfill(json={"devices": devices, "published": []}))
    for device, fast, slow, verdict, reason, context in [
        (
            "fast",
            ("fits", 262144),
            ("fits", 64),
            "Fits the Fast GPU",
            "is not downloaded",
            ": 262,144 tokens",
        ),
        ("fast", ("tight", 4096), ("fits", 64), "Tight on the Fast GPU", "most that fits", ": 4,096 tokens"),
        ("slow", ("wont_fit",), ("fits", 65536), "Fits the CPU", "over: it is too small", ": 65,536 tokens"),
        ("slow", ("wont_fit",), ("wont_fit",), "Too large for this machine", "not known to pay", ""),
    ]:
        facts |= {"device": device, "plans": [plan("fast", *fast), plan("slow", *slow)]}
        page.goto("about:blank")
        page.goto(studio.address)
        visit(page, "Library")
        expect(page.get_by_role("listitem", name="large", exact=True)).to_contain_text(verdict)
        press(page, "Settings of large")
        expect(page.get_by_role("dialog")).to_contain_text(reason)
        expect(page.get_by_label("Context")).to_have_attribute("placeholder", "Automatic" + context)
        shoot(page, f"choices-{fast[0]}-{slow[0]}")
    expect(page.locator("html")).to_have_css("color-scheme", "dark")

    page.keyboard.press("Escape")
    fetched = []
    page.route("**/api/server/start", lambda route: route.fulfill(json={}))
    page.route("**/api/models/download", lambda route: (fetched.append(route), route.fulfill(json={})))
    with page.expect_request("**/api/server/start") as started:
        press(page, "Start")
    flags = started.value.post_data_json["flags"]
    assert (flags["device"], flags["context"], flags["draft-dir"], flags["disk-kv"]) == (
        None,
        None,
        None,
        True,
    )
    assert not fetched, "a draft does not pay on that device"

    facts |= {"device": "fast", "plans": [plan("fast", "fits", 64), plan("slow", "fits", 64)]}
    page.reload()
    visit(page, "Library")
    with page.expect_request("**/api/models/download") as fetching:
        page.get_by_role("listitem", name="large", exact=True).get_by_role("button", name="Start").click()
    assert fetching.value.post_data_json == {"model": "owner/draft"}


def test_a_running_models_memory_counts_as_free(scripted, page):
    with page.expect_request(
        lambda r: r.url.endswith("models/check") and r.post_data_json["reclaim"]
    ) as check:
        visit(page, "Library")
    assert check.value.response().ok


def test_a_download_shows_its_speed(studio, page):
    state, began = studio.call("state"), time.monotonic()

    def answer(route):
        progress = {"task": "downloading", "done": 2e7 * (time.monotonic() - began), "total": 7.6e9}
        route.fulfill(json=state | {"downloads": [{"model": MODEL, "progress": progress, "error": ""}]})
        state["changes"] = []

    page.route("**/api/state", answer)
    page.goto(studio.address)
    expect(page.get_by_label("Your models")).to_contain_text(re.compile(r"MB/s · 6 min left"))


def test_the_page_opens_on_damaged_files(studio, page):
    (studio.folder / "settings.json").write_text('{"version": 1, "folders": "/"}')
    (studio.folder / "chats").mkdir()
    (studio.folder / "chats/a.json").write_text('{"version": 1, "messages": 7}')
    page.goto(studio.address)
    expect(page.get_by_text("Your library is empty")).to_be_visible()
    expect(page.get_by_role("alert")).to_contain_text("settings.json.damaged-1")
    shoot(page, "damaged")
    visit(page, "Chat")
    press(page, "Unreadable chat")
    expect(page.get_by_role("alert")).to_contain_text("a.json is damaged")


def test_a_folder_is_added_by_keyboard_and_removing_it_keeps_its_files(studio, user, script, page):
    (user.home / "website").mkdir()
    (user.home / "website/config.json").write_text('{"theme": "blue"}')
    (user.home / "weightless").mkdir()
    shutil.copy(PACK / "config.json", user.home / "weightless")
    page.goto(studio.address.partition("#")[0])
    expect(page.get_by_text("Studio is locked")).to_be_visible()
    page.goto(studio.address)
    page.get_by_role("button", name="Add a folder").press("Enter")
    expect(page.get_by_label("Path")).to_have_value(str(user.home))
    expect(page.get_by_label("Path")).to_be_focused()
    page.keyboard.press("Enter")
    problem = dialog(page).get_by_role("status")
    expect(problem).to_contain_text("config.json")
    expect(dialog(page).get_by_role("listitem").filter(has_text="Model")).to_have_text(
        ["json-callerModel", "thinkerModel"]
    )
    shoot(page, "folder")
    page.get_by_label("Path").fill("~/website")
    page.keyboard.press("Enter")
    expect(problem).to_contain_text("website/")
    page.evaluate("text => navigator.clipboard.writeText(text)", f'"{script.model}"')
    page.keyboard.press("ControlOrMeta+V")
    expect(page.get_by_label("Path")).to_have_value(str(script.model))
    page.keyboard.press("Enter")

    press(page, "Remove thinker")
    assert studio.call("settings")["folders"] == [str(script.model)]
    press(page.get_by_role("dialog"), "Remove")
    expect(page.get_by_text("Your library is empty")).to_be_visible()
    assert json.loads((script.model / "config.json").read_text())

    press(page, "Quit Studio")
    press(page.get_by_role("dialog"), "Quit")
    expect(page.get_by_text("Studio has quit")).to_be_visible()
    studio.process.communicate(timeout=PATIENCE)
    assert studio.process.returncode == 0

    with Studio(user, f"--port={studio.port}"):
        expect(page.get_by_text("Your library is empty")).to_be_visible()


def test_the_browser_gets_a_ticket_and_never_the_key(user, studio, page):
    address = studio.invitation(user)
    assert studio.key not in address
    page.goto(address)
    expect(page.get_by_text("Your library is empty")).to_be_visible()
    assert "ticket" not in page.url


def test_the_status_is_the_servers(studio, user, page):
    other = pack_with(user.home / "other", {})
    start(page, studio, PACK)
    studio.call("settings", folders=[str(PACK), str(other)])
    page.get_by_label("Model", exact=True).select_option(str(other))
    expect(status(page)).to_have_text("Running: tiny-pack")
    expect(page.get_by_text("tokens of context")).to_be_hidden()
    page.get_by_label("Model", exact=True).select_option(str(PACK))

    os.kill(studio.server("running")["pid"], signal.SIGSTOP)
    expect(status(page)).to_have_text("Not responding")
    press(page.get_by_role("alert"), "Restart")
    expect(page.get_by_text("tokens of context")).to_be_visible()
    expect(status(page)).to_have_text("Running")

    os.kill(studio.server("running")["pid"], signal.SIGTERM)
    expect(page.get_by_role("alert")).to_contain_text(
        "stopped unexpectedly. Another program told it to stop."
    )


def test_a_model_that_is_gone_is_not_offered(studio, user, page):
    user.run("pull", MODEL)
    moving = pack_with(user.home / "moving", {})
    studio.call("settings", folders=[str(moving), str(PACK)], last=MODEL)
    page.goto(studio.address)
    press(page, "Start model")
    expect(status(page)).to_have_text("Running")
    press(page, "Stop")
    expect(status(page)).to_have_text("Stopped")
    user.run("remove", MODEL)
    offered = page.get_by_label("Model", exact=True)
    expect(offered.get_by_role("option")).to_have_text(
        ["moving", "tiny-pack"] if str(moving) < str(PACK) else ["tiny-pack", "moving"]
    )
    assert "not among your downloads" in studio.refusal(404, "server/start", model=MODEL, flags={})

    visit(page, "Library")
    press(entry(page, "tiny-pack"), "Start")
    working = studio.server("running")
    expect(status(page)).to_have_text("Running")

    # The page must learn of the move from the click: the poll sees nothing, and checks wait for the move.
    checks = []
    page.route("**/api/models/missing", lambda route: route.fulfill(json=[]))
    page.wait_for_event("response", lambda r: r.url.endswith("/missing"))
    expect(button(entry(page, "moving"), "Switch")).to_be_visible()
    page.route("**/api/models/check", lambda r: checks.append(r) if moving.exists() else r.continue_())
    press(entry(page, "moving"), "Switch")
    moving.rename(user.home / "moved")
    for check in checks:
        check.continue_()
    expect(page.get_by_role("alert")).to_contain_text("is gone; it was moved")
    expect(entry(page, "moving")).to_contain_text("is gone")
    expect(status(page)).to_have_text("Running")
    assert studio.server("running") == working

    page.unroute("**/api/models/check")
    page.unroute("**/api/models/missing")
    until(lambda: page.wait_for_event("response", lambda r: r.url.endswith("/missing")).json())
    (user.home / "moved").rename(moving)
    expect(button(entry(page, "moving"), "Switch")).to_be_visible()


def test_downloads_that_are_unsupported_gated_failing_and_cut(studio, hub, page):
    page.goto(studio.address)
    model, config = entry(page, "model"), hub.files["config.json"]
    hub.files["config.json"] = config.replace(b"qwen3_5_moe", b"mamba").replace(b"Qwen3_5Moe", b"Mamba")
    go = hold_halfway(hub, LARGE_FILE)
    get(page, MODEL)
    expect(model).to_contain_text("Mach cannot run owner/model")
    go.set()
    press(model, "Dismiss")
    expect(page.get_by_text("Your library is empty")).to_be_visible()
    assert studio.call("models") == []

    def gate(handler):
        if handler.headers["Authorization"] != "Bearer hf_right":
            return handler.reply(401, headers={"X-Error-Code": "GatedRepo"})
        return handler.send_file(config)

    hub.files["config.json"] = config
    hub.faults = {
        "config.json": itertools.repeat(gate),
        LARGE_FILE: iter([lambda h: h.reply(400), lambda h: h.send_file(hub.files[LARGE_FILE], cut=1000)]),
    }
    get(page, MODEL)
    expect(model).to_contain_text("accept its terms on its page, and add an access token in the library.")
    press(page, "Access token")
    dialog(page).get_by_label("Token").fill("two words")
    press(page, "Save")
    expect(dialog(page)).to_contain_text("An access token is one word")
    shoot(page, "token")
    dialog(page).get_by_label("Token").fill(" hf_right ")
    press(page, "Save")
    expect(model).to_contain_text("answered HTTP 400")
    press(model, "Try again")
    expect(model).to_contain_text("Mach-1 pack")
    assert hub.ranges(LARGE_FILE)[-1] == "bytes=1000-"
    assert "hf_right" not in json.dumps([studio.call("state"), studio.call("settings")])
    press(page, "Access token")
    press(page, "Remove it")
    until(lambda: not (studio.folder / "token").exists())


def test_another_tools_download_is_called_unsupported(studio, user, page):
    snapshot = user.repository / "snapshots" / ("a" * 40)
    snapshot.mkdir(parents=True)
    (snapshot / "config.json").write_text('{"model_type": "bert", "architectures": ["BertModel"]}')
    (user.repository / "refs").mkdir()
    (user.repository / "refs/main").write_text(snapshot.name)
    page.goto(studio.address)
    visit(page, "Library")
    page.get_by_text("1 more in the Hugging Face cache").click()
    expect(entry(page, "model")).to_contain_text("Mach does not run this architecture")


def test_a_models_settings_are_checked_and_shared_between_windows(studio, page):
    start(page, studio, PACK)
    other = second_tab(page)
    press(other, "Model settings")
    other.get_by_label("Prompt cache").select_option("off")

    press(page, "Model settings")
    for wrong in ("8 thousand", "1", "257k", "8.5"):
        page.get_by_label("Context").fill(wrong)
        assert "from 2 to 262144" in page.get_by_label("Context").evaluate("field => field.validationMessage")
    page.get_by_label("Context").clear()
    page.get_by_label("Context").press_sequentially("8k")
    for wrong, reason in [("banana", "banana is no folder"), (str(PACK), "choose another draft")]:
        page.get_by_label("Draft").fill(wrong)
        press(page, "Save")
        expect(dialog(page).get_by_role("alert")).to_contain_text(reason)
    page.get_by_label("Draft").clear()
    press(page, "Save")
    expect(page.get_by_text("Your new settings apply once tiny-pack restarts.")).to_be_visible()

    press(other, "Save and restart")
    expect(page.get_by_text("8,192 tokens of context")).to_be_visible()
    assert studio.call("settings")["overrides"] == {str(PACK): {"context": "8192", "cache": "off"}}
    expect(page.get_by_text("Your new settings")).to_be_hidden()

    with socket.create_server(("127.0.0.1", 0)) as taken:
        press(page, "Model settings")
        dialog(page).get_by_label("Port").fill(str(taken.getsockname()[1]))
        press(page, "Save and restart")
        expect(page.get_by_role("alert")).to_contain_text("or choose another in the model's settings.")


def test_a_double_click_acts_once(user, script, page):
    user.program = script.program
    script.say(END_THINK, "On and on", " the", step_ms=20)
    with Studio(user, MACH_TEST_SCRIPT=str(script.file)) as studio:
        studio.call("settings", folders=[str(script.model)])
        page.goto(studio.address)
        button(page, "Start").dblclick(delay=60)
        expect(page.get_by_placeholder("Write a message")).to_be_visible()
        box(page).fill("Go")
        button(page, "Send").dblclick(delay=60)
        expect(replies(page)).to_contain_text("On and on the")
        expect(button(page, "Stop the reply")).to_be_visible()


@pytest.mark.skipif(sys.platform != "linux", reason="the scripted GPU needs a linker that wraps symbols")
@pytest.mark.parametrize(
    ("free", "badge"),
    [
        ("900000000 900000000", "Fits the Scripted GPU"),
        ("400000000 900000000", "Tight on the Scripted GPU"),
        ("1000 900000000", "Fits the CPU"),
        ("1000 1000", "Too large for this machine"),
    ],
)
def test_the_badges_follow_the_real_plans_for_a_gpu(user, script, page, free, badge):
    user.program = script.program
    with Studio(user, MACH_TEST_FREE=free) as studio:
        studio.call("settings", folders=[str(PACK)])
        page.goto(f"{studio.address}")
        visit(page, "Library")
        expect(entry(page, "tiny-pack")).to_contain_text(badge)
        expect(entry(page, "Mach-1-Additive-35B")).to_contain_text("Too large for this machine")


@pytest.mark.skipif(sys.platform != "linux", reason="the scripted GPU needs a linker that wraps symbols")
def test_the_status_follows_the_server_to_the_next_device(user, script, page):
    user.program = script.program
    script.say(END_THINK, "Yes.", END, on_gpu=[-1])
    with Studio(user, MACH_TEST_FREE="900000000 900000000", MACH_TEST_SCRIPT=str(script.file)) as studio:
        start(page, studio, script.model)
        details = page.get_by_text("tokens of context")
        expect(details).to_contain_text("Scripted GPU")
        say(page, "Well?")
        expect(replies(page)).to_contain_text("the scripted device is lost")
        expect(details).to_contain_text("CPU")
        expect(status(page)).to_have_text("Running")


def test_a_small_gpu_says_what_lies_in_main_memory_and_takes_a_cap(studio, page):
    host = {
        "host_embedding_bytes": 3e8,
        "host_expert_bytes": 1.5e9,
        "host_expert_layers": 10,
        "pinned_bytes": 1.8e9,
        "bus_bytes_per_token": 47e6,
    }
    studio.call("settings", folders=[str(PACK)])
    facts = studio.call("models/check", model=str(PACK), gpu_memory_gb="6.5")
    facts["plans"] = [plan | host for plan in facts["plans"]]
    devices = [{"name": "cpu", "label": "Small GPU", "gpu": True}]
    page.route("**/api/devices", lambda route: route.fulfill(json={"devices": devices, "published": []}))
    page.route("**/api/models/check", lambda route: route.fulfill(json=facts))
    page.goto(studio.address)
    visit(page, "Library")
    expect(entry(page, "tiny-pack")).to_contain_text("Fits the Small GPU, with main memory")
    press(page, "Settings of tiny-pack")
    expect(page.get_by_role("dialog")).to_contain_text("with the experts of 10 layers")
    page.get_by_label("GPU memory").fill("6.5")
    shoot(page, "cap")
    press(page, "Save and start")
    until(lambda: page.wait_for_timeout(50) or studio.call("state")["server"]["state"] == "running")
    server = studio.call("state")["server"]
    assert server["flags"]["gpu-memory-gb"] == "6.5"

    statistics = page.request.get(server["url"] + "/v1/stats").json()
    assert [statistics["memory"][name] for name in host] == [0] * len(host)
    statistics["memory"] |= host | {"weights_bytes": 7.6e9}
    page.route("**/v1/stats", lambda route: route.fulfill(json=statistics))
    visit(page, "Server")
    expect(page.get_by_label("Where the model lies")).to_contain_text(
        re.compile(
            r"The embeddingIn main memory300\S* MB"
            r"The experts of 10 layersIn main memory; the GPU reads 47\S* MB of them for each token1\.50? GB"
            r"Other weightsOn the Small GPU5\.80? GB"
        )
    )
    shoot(page, "placement")


def test_a_gpu_server_says_what_lies_on_it_and_the_doctor_reports(studio, page):
    devices = [{"name": "cpu", "label": "Fast GPU", "gpu": True}]
    page.route("**/api/devices", lambda route: route.fulfill(json={"devices": devices, "published": []}))
    start(page, studio, PACK)
    visit(page, "Server")
    expect(page.get_by_label("Where the model lies").get_by_text("On the Fast GPU")).to_have_count(2)
    press(page, "Test the devices")
    expect(page.locator(".code")).to_contain_text("ok against the reference")
    page.locator(".code").scroll_into_view_if_needed()
    shoot(page, "doctor")


def test_everything_works_at_360_px(scripted, script, page):
    def fits():
        """Nothing scrolls sideways, and no control lies beyond the window."""
        assert (
            page.evaluate("""() => [
            ...[...document.querySelectorAll("html, .view, .transcript, dialog")]
                .filter((e) => e.scrollWidth > e.clientWidth),
            ...[...document.querySelectorAll("button, a, input, select, textarea, .status")]
                .filter((e) => e.getBoundingClientRect().right > innerWidth),
        ].map((e) => e.outerHTML.slice(0, 100))""")
            == []
        )

    page.set_viewport_size(NARROW)
    script.say(END_THINK, f"{'long' * 30}\n\n```\n{'wide ' * 30}\n```", END)
    say(page, "word" * 30)
    expect(replies(page)).to_contain_text("tokens/s")
    assert box(page).bounding_box()["width"] > 300
    fits()
    for name in ("Chat settings", "Model settings", "Edit the message", "Export"):
        press(page, name)
        expect(dialog(page)).to_be_visible()
        fits()
        press(page, "Cancel")
    press(page, "Show the chats")
    expect(page.get_by_label("Search the chats")).to_be_visible()
    fits()
    shoot(page, "drawer")
    press(page, "New chat")
    expect(page.get_by_text("What would you like to ask?")).to_be_visible()
    fits()
    for view, landmark in [("Library", "Fits the"), ("Server", "Throughput"), ("Connect", "OpenAI address")]:
        visit(page, view)
        expect(page.get_by_text(landmark).first).to_be_visible()
        fits()
        shoot(page, view.lower())
