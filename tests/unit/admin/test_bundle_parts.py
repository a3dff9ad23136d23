import asyncio
import base64
import errno
import json
import os

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from hypothesis import given
from hypothesis import strategies as st

from sidestep.admin.bundle import archive, contents, reader, shapes
from sidestep.admin.bundle.redaction import Redactor
from sidestep.kube import crds
from sidestep.kube.client import ApiError, connect
from sidestep.model.base.errors import SidestepError
from tests.support.bundles import Bundle
from tests.support.fake_api import fake_api, listing, status
from tests.support.stored import STORED, lost
from tests.support.world import sidestep

WORD = "hunter-two"
KEY = "-----BEGIN EC PRIVATE KEY-----\nhunter+two\nhunter+two\n-----END EC PRIVATE KEY-----"


@pytest.mark.parametrize(
    "text",
    [
        f"401 with Authorization: Bearer {WORD}",
        f"401 with Authorization: Token {WORD}",
        f"the plugin ran: login --client-secret {WORD} --quiet",
        f"cannot pull with ghp_{WORD}",
        f"headers=<CIMultiDict('Authorization': 'Basic {WORD}')>",
        f"cannot reach the cluster at https://me:{WORD}@10.0.0.1:6443: timed out",
        f"the proxy socks5://me:p@ss{WORD}@proxy gave no connection",
        f"GET https://registry/blob?X-Amz-Signature={WORD}&a=b",
        f'denied: {{"password": "a {WORD}"}}',
        f"AWS_SECRET_ACCESS_KEY={WORD}",
        f"in line 3: token: {WORD}",
        f"refused eyJhbGciOi.{WORD}.c2ln",
        f"refused k8s-aws-v1.{WORD}",
        "joined with hunter.0123456789abcdef",
        "said hunterAb3dEf6hIj9lMn2pQr5tUv8xYz1BcD4",
        KEY,
        f"Avoiding node n0 for 10m; pod a failed there: Error: {WORD}",
        f"Quarantined node n0 for all pods. The probe probe:own fails there and passes on n1, n2: a: {WORD}",
        f"The probe probe:own fails on n0, n1, and passes outside on n2: {WORD}",
        f"its termination message cannot be read (malformed): '{WORD}'",
        f'runc create failed: invalid environment variable "A={WORD}"',
        f"Readiness probe failed: {WORD}",
    ],
)
def test_a_credential_or_a_programs_output_is_removed_from_texts_and_logs(text):
    redactor = Redactor()
    record = redactor.log(json.dumps({"level": "info", "message": text}))
    assert json.loads(record)["level"] == "info"
    for result in (redactor.text(text), redactor.log(text), record):
        assert "hunter" not in result and "[removed]" in result


@pytest.mark.parametrize(
    "text",
    [
        "The probe check:dns fails there and passes on n1, n2: 10.96.0.10 gave no answer in 1 s",
        'MountVolume.SetUp failed for volume "v" : secret "nope" not found',
        f"registry.example.com/team/sidestep@sha256:{'0a1b' * 16}",
        "ValueError: ip-10-0-12-34.eu-west-1.compute.internal has FailedPrepareDynamicResources",
        'File "/opt/sidestep/lib/python3.11/site-packages/sidestep/kube/client.py", line 3',
        "Readiness probe failed: HTTP probe failed with statuscode: 503",
        "NVIDIA-A100-SXM4-80GB-MIG-1g-10gb",
    ],
)
def test_what_a_bug_report_needs_stays(text):
    assert Redactor().text(text) == text


@pytest.mark.parametrize(
    "entry",
    [{"reason": "Error"}, {"name": "probe:own", "reason": "ProbePassed"}, {"reason": "FailedPostStartHook"}],
)
def test_a_stored_termination_message_is_removed_whole(entry):
    redacted = Redactor().data([{**entry, "message": f"{WORD} Error: more"}])
    assert redacted == [{**entry, "message": "[removed]"}]


@given(st.text('abcdef-!é"', min_size=12, max_size=30), st.binary(max_size=5))
def test_a_variables_value_is_removed_wherever_it_is_quoted(value, before):
    redactor = Redactor()
    redactor.learn({"containers": [{"env": [{"name": "A", "value": value}]}]})
    assert redactor.text(f"<{value}> <{json.dumps(value)[1:-1]}>") == "<[removed]> <[removed]>"
    assert "[removed]" in redactor.text(base64.b64encode(before + value.encode() + b".").decode())


def test_a_word_of_a_script_is_learned_but_not_our_own_flags_or_namespace():
    redactor = Redactor(public="sidestep-system")
    args = ["curl -H 'X-Key: abcdef123456' web", "--watch-namespace=team-12345678"]
    redactor.learn({"args": args, "env": [{"value": "sidestep-system"}, {"value": "true"}]})
    kept = "team-12345678 sidestep-system true"
    assert redactor.text(f"abcdef123456 {kept}") == f"[removed] {kept}"


def test_a_log_cannot_control_a_terminal():
    assert Redactor().log("a\x1b[2J\n{b\n") == "a\\x1b[2J\n{b\n"


@pytest.mark.parametrize("body", STORED["26ac01a"], ids=lambda body: body["kind"])
def test_our_objects_lose_only_pod_templates_and_the_checkpoint(body):
    (plural,) = (plural for plural, spec in crds.shipped().items() if spec["names"]["kind"] == body["kind"])
    copied = Redactor().data(shapes.copy(body, shapes.of_crd(plural)))
    assert [at for at in lost(body, copied) if "/template/" not in at and "/checkpoint/" not in at] == []


def test_an_unknown_or_misshapen_field_is_left_out():
    probe = {"name": "a", "new": WORD, "resources": {"a/b": {"c": WORD}}, "template": {"spec": WORD}}
    body = {"metadata": {"labels": {"a": WORD}}, "spec": {"nodeHealth": {"probes": [probe]}}}
    assert WORD not in json.dumps(shapes.copy(body, shapes.of_crd("sidesteppolicies")))


def test_a_container_status_loses_its_messages():
    ended = {"terminated": {"exitCode": 1, "reason": "Error", "message": WORD}}
    pod = {"status": {"containerStatuses": [{"state": {"waiting": {"message": WORD}}, "lastState": ended}]}}
    (copied,) = shapes.copy(pod, shapes.POD)["status"]["containerStatuses"]
    assert copied == {
        "state": {"waiting": {}},
        "lastState": {"terminated": {"exitCode": 1, "reason": "Error"}},
    }


def read(api, tmp_path):
    async def run():
        async with connect(str(api.kubeconfig)) as client:
            return await reader.read(client, "home", Redactor())

    archive.write(path := tmp_path / "b.tgz", asyncio.run(run()).render(Redactor(), 0), 0)
    return Bundle(path)


def text(body):
    async def answer(request):
        return web.Response(text=body)

    return answer


def test_failed_reads_are_listed_and_a_crashing_replica_has_both_logs(tmp_path):
    crashed = {"containerStatuses": [{"name": "sidestep", "lastState": {"terminated": {"exitCode": 1}}}]}
    pods = "/api/v1/namespaces/home/pods"
    with fake_api(tmp_path) as api:
        api.script[pods] = [listing(1, *({"metadata": {"name": name}, "status": crashed} for name in "ab"))]
        api.script[f"{pods}/a/log"] = [text(f"sent Bearer {WORD}\n")] * 2
        api.script[f"{pods}/b/log"] = [status(403)] * 2
        api.script["/apis/sidestep.dev/v1alpha1/detours"] = [status(404)]
        api.script["/api/v1/events"] = [status(500, message=f"sent Bearer {WORD}")]
        bundle = read(api, tmp_path)
    assert {query["previous"] for query in api.requests[f"{pods}/a/log"]} == {"true", "false"}
    assert bundle.texts["logs/a.previous.log"] == bundle.texts["logs/a.log"] == "sent Bearer [removed]\n"
    assert bundle.missing("forbidden").keys() == {"logs/b.log", "logs/b.previous.log"}
    assert bundle.missing("notRead") == {
        "resources/detours.json": "its CRD is not installed",
        "events.json": "sent Bearer [removed]",
    }


def test_of_very_many_nodes_those_in_trouble_stay(tmp_path, monkeypatch):
    def node(number):
        ready = {"type": "Ready", "status": str(number != 7)}
        return {"metadata": {"name": f"n{number}"}, "status": {"conditions": [ready]}}

    monkeypatch.setattr(reader, "MAX_OBJECTS", 3)
    monkeypatch.setattr(reader, "MAX_LISTED", 10)
    with fake_api(tmp_path) as api:
        api.script["/api/v1/nodes"] = [listing(1, *map(node, range(n, n + 5)), more="x") for n in (0, 5, 10)]
        bundle = read(api, tmp_path)
    assert [node["metadata"]["name"] for node in bundle["nodes.json"]] == ["n7", "n0", "n1"]
    assert [entry["cut"] for entry in bundle.index["files"] if "cut" in entry] == ["there are over 10"]


def test_a_file_of_large_objects_is_cut_and_stays_json(monkeypatch):
    monkeypatch.setattr(contents, "MAX_LIST_BYTES", 1000)
    found = contents.Contents()
    found.add_list("a.json", "", [{"a": "x" * 300}] * 5, 5, whole=True)
    texts = found.render(Redactor(), 0)
    assert len(json.loads(texts["a.json"])) == 3 and "cut: there are 5" in texts["index.yaml"]


def test_a_long_log_keeps_its_last_whole_lines_and_a_lost_connection_is_an_error(monkeypatch):
    async def run():
        app = web.Application()
        app.router.add_get("/", text("one\ntwo\nthree\nfour\n"))
        async with aiohttp.ClientSession() as session, TestServer(app) as server:
            assert await reader.read_tail(session, str(server.make_url("/")), {}) == ("three\nfour\n", True)
            monkeypatch.setattr(session, "get", dropped)
            with pytest.raises(ApiError, match="disconnected"):
                await reader.read_tail(session, str(server.make_url("/")), {})

    def dropped(*arguments, **options):
        raise aiohttp.ServerDisconnectedError

    monkeypatch.setattr(reader, "MAX_LOG_BYTES", 13)
    asyncio.run(run())


def fail_with(number):
    def fail(*arguments):
        raise OSError(number, os.strerror(number))

    return fail


@pytest.mark.parametrize("hard_links", [True, False])
def test_the_archive_is_private_and_replaces_no_file(tmp_path, monkeypatch, hard_links):
    if not hard_links:
        monkeypatch.setattr(os, "link", fail_with(errno.EPERM))
    archive.write(path := tmp_path / "b.tgz", {"index.yaml": "files: []"}, 0)
    with pytest.raises(SidestepError, match="already exists"):
        archive.write(path, {"index.yaml": "other"}, 0)
    assert Bundle(path).index == {"files": []} and path.stat().st_mode & 0o777 == 0o600
    assert list(tmp_path.iterdir()) == [path]


def test_a_full_disk_leaves_nothing_behind(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", fail_with(errno.ENOSPC))
    with pytest.raises(SidestepError, match="No space left"):
        archive.write(tmp_path / "b.tgz", {"a": "b"}, 0)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("name", "error"),
    [
        ("file", "already exists"),
        ("dangling", "already exists"),
        ("absent/b.tgz", "No such file or directory"),
        ("file/b.tgz", "Not a directory"),
        ("x" * 300, "too long"),
        *((name, "not the name of a file") for name in ("", "-", ".", "new/")),
    ],
)
def test_a_bad_path_is_named(tmp_path, monkeypatch, name, error):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    (tmp_path / "dangling").symlink_to("nowhere")
    with pytest.raises(SidestepError, match=error):
        archive.check_path(name)


def test_the_path_is_checked_before_the_cluster_is_asked(tmp_path):
    (path := tmp_path / "b.tgz").write_text("mine")
    result = sidestep("doctor", "--bundle", path)
    assert (result.returncode, path.read_text()) == (1, "mine") and "already exists" in result.stderr
