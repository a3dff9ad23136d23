"""`--watch` and completion when the API server fails."""

import asyncio

import pytest
from click.shell_completion import ShellComplete

from sidestep.app.main import sidestep
from sidestep.cli import completion, watch
from sidestep.kube.client import ApiError, connect
from sidestep.kube.resources import PODS
from tests.support.fake_api import fake_api, item, listing, status, stream


async def follow(api, until, labels=""):
    lines, printer = {}, watch.Printer(["NAME"], "table", events=True)

    def put(body):
        lines[name] = watch.Line(0, [name := body["metadata"]["name"]], {}, [name])

    def show():
        printer.show(dict(lines))
        if until in lines:
            raise EOFError

    async with asyncio.timeout(60), connect(api.kubeconfig) as client:
        watcher = watch.Watcher(client)
        await watcher.add(watch.Feed(resource=PODS, labels=labels, put=put, remove=lines.pop))
        await watcher.run(show)


def test_a_watch_outlasts_an_outage_and_prints_only_the_difference(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(watch, "_RETRY_DELAYS", (0.01,))
    with fake_api(tmp_path) as api, pytest.raises(EOFError):
        api.script["/api/v1/pods"] = [
            listing(2, item("a", 1), item("b", 2)),
            *(stream(then="cut"), status(503), stream(("ERROR", {"code": 410}))),
            listing(9, item("b", 2), item("c", 8)),
        ]
        asyncio.run(follow(api, "c"))
    out, err = capsys.readouterr()
    assert out.split() == ["EVENT", "NAME", "ADDED", "a", "ADDED", "b", "DELETED", "a", "ADDED", "c"]
    assert err.count("interrupted") == err.count("Watching again") == 1


def test_the_server_applies_a_selector_so_an_event_costs_no_request(tmp_path):
    with fake_api(tmp_path) as api, pytest.raises(EOFError):
        api.script["/api/v1/pods"] = [listing(1), stream(("ADDED", item("a", 2)))]
        api.script["/api/v1/namespaces/ml/pods"] = [listing(2, item("a", 2))]
        asyncio.run(follow(api, "a", "team=a"))
    assert [sent.get("labelSelector") for path in api.requests.values() for sent in path] == ["team=a"] * 2


def test_the_page_completes_its_namespace(tmp_path, monkeypatch):
    monkeypatch.setattr(completion, "PATIENCE", 60)
    with fake_api(tmp_path) as api:
        api.script["/api/v1/namespaces"] = [listing(1, item("ml", 1))]
        words = ["ui", "--kubeconfig", api.kubeconfig, "-n"]
        assert [c.value for c in ShellComplete(sidestep, {}, "", "").get_completions(words, "")] == ["ml"]


def test_a_missing_right_to_watch_is_an_error(tmp_path):
    with fake_api(tmp_path) as api, pytest.raises(ApiError, match="403"):
        api.script["/api/v1/pods"] = [listing(1), status(403)]
        asyncio.run(follow(api, "never"))


def test_completion_is_silent_when_the_server_never_answers(tmp_path, capsys, monkeypatch):
    def complete(*words):
        return [
            c.value for c in ShellComplete(sidestep, {}, "", "").get_completions(list(words[:-1]), words[-1])
        ]

    monkeypatch.setattr(completion, "PATIENCE", 0.2)
    with fake_api(tmp_path) as api:
        api.script["/api/v1/nodes"] = [stream()]
        assert complete("trust", "--kubeconfig", api.kubeconfig, "") == []
        assert complete("status", "--kubeconfig", api.kubeconfig, "--context", "f") == ["fake"]
        assert complete("explain", "--kubeconfig", api.kubeconfig, "d") == ["daemonset/", "deployment/"]
    assert capsys.readouterr() == ("", "")
