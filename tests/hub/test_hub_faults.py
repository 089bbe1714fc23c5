"""Downloads from a hub, over a network and onto a disk that misbehave."""

import json
import random
import resource
import shutil
import threading
import time
from itertools import repeat

import pytest
from mock_hub import MODEL, MockHub, blob_name

from support.tls import self_signed

WEIGHTS = "model.safetensors"


def assert_not_taken_for_whole(user):
    assert not list(user.repository.glob(f"snapshots/*/{WEIGHTS}"))
    assert "ready" not in user.run("list")
    user.fail("resolve", MODEL, variables={"HF_HUB_OFFLINE": "1"})


def redirect_to(server):
    return lambda h: h.reply(302, b"moved", {"Location": server.url + h.path})


def test_broken_connections_resume_where_they_stopped(hub, user):
    data = hub.files[WEIGHTS]
    stops = sorted(random.Random(2).sample(range(1, len(data)), 20))
    sizes = [stop - start for start, stop in zip([0, *stops], stops, strict=False)]
    hub.faults[WEIGHTS] = iter([lambda h, size=size: h.send_file(data, cut=size) for size in sizes])
    assert user.fetch() == hub.files
    assert hub.ranges(WEIGHTS) == [None] + [f"bytes={stop}-" for stop in stops]


def test_server_without_ranges_or_lengths(hub, user):
    data = hub.files[WEIGHTS]
    hub.faults[WEIGHTS] = iter(
        [
            lambda h: h.reply(200, data, {"Content-Length": None}, cut=700_001),
            lambda h: h.send_file(data, ranges=False),
        ]
    )
    assert user.fetch() == hub.files
    assert len(hub.ranges(WEIGHTS)) == 2


def test_killed_download_resumes(hub, user):
    def send_some(handler):
        handler.send_file(hub.files[WEIGHTS], cut=500_000)

    hub.faults[WEIGHTS] = iter([send_some, lambda _: process.kill()])
    process = user.start("pull", MODEL)
    process.communicate(timeout=60)
    assert_not_taken_for_whole(user)
    assert user.fetch("resolve") == hub.files
    assert hub.ranges(WEIGHTS)[-1] == "bytes=500000-"


@pytest.mark.parametrize("size", [1000, 1_200_000, 1_300_000])
def test_wrong_partial_file_is_started_again(hub, user, size):
    partial = user.repository / "blobs" / f"{blob_name(WEIGHTS, hub.files[WEIGHTS])}.incomplete"
    partial.parent.mkdir(parents=True)
    partial.write_bytes(bytes(size))
    assert user.fetch() == hub.files
    assert not partial.exists()


@pytest.mark.parametrize("name", [WEIGHTS, "tokenizer.json"])
@pytest.mark.parametrize("damage", [lambda data: data[::-1], lambda data: data + b"x"])
def test_wrong_contents_are_refused(hub, user, name, damage):
    hub.faults[name] = repeat(lambda h: h.send_file(damage(hub.files[name])))
    assert f"{name} arrived damaged" in user.fail("pull", MODEL)
    assert not list(user.repository.glob(f"blobs/{blob_name(name, hub.files[name])}*"))
    assert_not_taken_for_whole(user)


def test_passing_errors_are_retried(hub, user):
    hub.faults = {
        "info": iter([lambda h: h.reply(503, b"x" * 100_000)]),
        "tree": iter([lambda h: h.reply(200, b"[{}, {}]", cut=3)]),
        WEIGHTS: iter([lambda h: h.reply(429, b"slow down")]),
    }
    assert user.fetch() == hub.files


def test_retries_end(hub, user):
    hub.faults[WEIGHTS] = repeat(lambda h: h.send_file(hub.files[WEIGHTS], cut=1000, ranges=False))
    assert "try again" in user.fail("pull", MODEL)
    assert len(hub.ranges(WEIGHTS)) == 6
    assert_not_taken_for_whole(user)


def test_silence_times_out(hub, user):
    over = threading.Event()
    hub.faults["info"] = repeat(lambda _: over.wait(60))
    assert "silent for 1 s" in user.fail("pull", MODEL, variables={"HF_HUB_ETAG_TIMEOUT": "1"})
    over.set()


@pytest.mark.parametrize("value", ["1500000000", "9" * 30, "-1", "soon"])
def test_odd_timeouts_do_no_harm(hub, user, value):
    variables = {"HF_HUB_ETAG_TIMEOUT": value, "HF_HUB_DOWNLOAD_TIMEOUT": value}
    assert user.fetch(variables=variables) == hub.files


def masked_listing(handler):
    entry = {"type": "file", "path": WEIGHTS, "size": 1, "oid": "a" * 40, "lfs": {"oid": "*" * 64, "size": 1}}
    handler.reply(200, json.dumps([entry]).encode())


@pytest.mark.parametrize(
    "name, fault, message",
    [
        ("info", lambda h: h.reply(401), "check the name"),
        ("info", lambda h: h.reply(429, headers={"Retry-After": 301}), "limits the rate"),
        ("info", lambda h: h.reply(429, headers={"RateLimit": '"api";r=0;t=3600'}), "later, in 3600 s"),
        (
            "info",
            lambda h: h.reply(403, headers={"X-Error-Message": "Mind the gap\x1b[2J"}),
            "says: Mind the gap)",
        ),
        ("info", lambda h: h.reply(200, b"<html>Log in</html>"), "makes no sense"),
        ("info", lambda h: h.reply(200), "makes no sense"),
        ("info", lambda h: h.reply(200, b'{"sha": "../../outside"}'), "makes no sense"),
        ("tree", lambda h: h.reply(200, b'[{"type":"file","path":"a","size":1,"oid":"../x"}]'), "no sense"),
        ("tree", lambda h: h.reply(200, b"[]", {"Link": f'<{h.path}>; rel="next"'}), "makes no sense"),
        ("info", lambda h: h.reply(404, headers={"X-Error-Code": "RevisionNotFound"}), "no such branch"),
        ("tree", masked_listing, "is gated"),
        ("config.json", lambda h: h.reply(403, headers={"X-Error-Code": "GatedRepo"}), "is gated"),
        (WEIGHTS, lambda h: h.reply(404), f"{WEIGHTS}: "),
        (WEIGHTS, lambda h: h.reply(302, headers={"Location": h.path}), "lead nowhere"),
        (WEIGHTS, lambda h: h.reply(302, headers={"Location": f"file://{__file__}"}), "unsafe address"),
    ],
)
def test_refusals_name_their_cause(hub, user, name, fault, message):
    hub.faults[name] = repeat(fault)
    assert message in user.fail("resolve", MODEL)
    assert_not_taken_for_whole(user)


def test_unreachable_hub(hub, user):
    hub.stop()
    assert hub.url in user.fail("resolve", MODEL)
    assert "HF_ENDPOINT" in user.fail("resolve", MODEL, variables={"HF_ENDPOINT": "no address"})


@pytest.mark.parametrize("name", ["../../../../escaped", "{home}/escaped", "a/../../escaped", "..", "a\nb"])
def test_file_names_cannot_leave_the_snapshot(hub, user, name):
    name = name.format(home=user.home)
    needed = dict(hub.files)
    hub.files[name] = b"x"
    assert user.fetch() == needed

    hub.commit = "b" * 40
    del hub.files[WEIGHTS]
    hub.files["model.safetensors.index.json"] = json.dumps({"weight_map": {"tensor": name}}).encode()
    assert "no file inside the" in user.fail("pull", MODEL)
    assert not list(user.home.rglob("escaped"))


def test_model_larger_than_the_disk_is_refused_at_once(hub, user):
    listing = hub.listing()
    listing[-1]["size"] = 2 * shutil.disk_usage(user.home).free + 10**9
    hub.listing = lambda: listing
    assert "disk is too full" in user.fail("pull", MODEL)
    assert WEIGHTS not in hub.downloads()


def test_failed_write_keeps_what_arrived(hub, user):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, 300_000))

    assert "cannot write" in user.fail("pull", MODEL, preexec_fn=limit_files)
    assert_not_taken_for_whole(user)
    assert user.fetch() == hub.files
    assert hub.ranges(WEIGHTS) == [None, "bytes=300000-"]


def test_token_stays_with_the_hub(hub, user):
    with MockHub(hub.files) as storage:
        storage.faults[WEIGHTS] = iter([lambda h: h.send_file(hub.files[WEIGHTS], cut=1000)])
        hub.faults[WEIGHTS] = repeat(redirect_to(storage))
        hub.faults["config.json"] = iter([lambda h: h.reply(307, headers={"Location": h.path})])
        assert user.fetch(variables={"HF_TOKEN": "hf_example"}) == hub.files
    assert {request.authorization for request in hub.requests} == {"Bearer hf_example"}
    assert [request.authorization for request in storage.requests] == [None, None]
    assert storage.ranges(WEIGHTS) == [None, "bytes=1000-"]


def test_token_sources(hub, user):
    def sent(**variables):
        user.run("pull", MODEL, variables=variables)
        return hub.requests[-1].authorization

    assert sent() is None
    (user.cache.parent / "token").write_bytes(b"\xef\xbb\xbfsaved\r\n")
    (user.home / "other").write_text("other")
    assert sent() == "Bearer saved"
    assert sent(HF_TOKEN_PATH="~/other") == "Bearer other"
    assert sent(HF_TOKEN=" given\n") == "Bearer given"
    assert sent(HF_HUB_DISABLE_IMPLICIT_TOKEN="1") is None
    message = user.fail("pull", MODEL, variables={"HF_TOKEN": "secret\r\nX-Other: 1"})
    assert "HF_TOKEN" in message and "secret" not in message


@pytest.mark.parametrize("variable", ["http_proxy", "HTTP_PROXY", "ALL_PROXY"])
def test_proxy_variables(hub, user, variable):
    with MockHub(hub.files) as proxy:  # answers in the hub's place
        user.run("pull", MODEL, variables={variable: proxy.url})
        assert proxy.requests and not hub.requests
        proxy.requests.clear()
        user.run("pull", MODEL, variables={variable: proxy.url, "NO_PROXY": "127.0.0.1"})
        assert hub.requests and not proxy.requests


def test_tls_is_verified_and_never_dropped(hub, user):
    pem = user.home / "hub.pem"
    with MockHub(hub.files, self_signed(pem)) as secure:
        user.environment["HF_ENDPOINT"] = secure.url + "/"
        assert "SSL_CERT_FILE" in user.fail("pull", MODEL)
        user.environment["SSL_CERT_FILE"] = str(pem)
        secure.faults[WEIGHTS] = iter([redirect_to(hub)])
        assert "unsafe address" in user.fail("pull", MODEL)
        assert user.fetch() == hub.files
    assert hub.requests == []


def test_the_wait_that_ratelimit_names_is_kept(hub, user):
    resets = []

    def limited(handler):
        resets.append(time.monotonic() + 1)
        handler.reply(429, headers={"RateLimit": '"api";r=0;t=1'})

    hub.faults["info"] = iter([limited])
    assert user.fetch() == hub.files and time.monotonic() >= resets[0]


@pytest.mark.parametrize(
    "words", ['User Access Token "laptop" is expired', "Invalid credentials in Authorization header"]
)
def test_an_expired_token_is_named(hub, user, words):
    hub.faults["info"] = repeat(lambda h: h.reply(401, headers={"X-Error-Message": words}))
    message = user.fail("resolve", MODEL, variables={"HF_TOKEN": "hf_old"})
    assert "token has expired" in message and words in message
