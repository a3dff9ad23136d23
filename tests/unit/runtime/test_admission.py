"""A review that fails is admitted unchanged, and only a bug is logged with a traceback."""

import asyncio

import pytest
from aiohttp.test_utils import TestClient, TestServer

from sidestep.kube.client import ApiError
from sidestep.runtime import admission


def serving(reviewer):
    synced = asyncio.Event()
    synced.set()
    app = admission.admission_app({"/steer": reviewer}, synced=synced, stopping=asyncio.Event())
    return TestClient(TestServer(app))


async def hangs(request):
    await asyncio.Event().wait()


async def is_refused(request):
    raise ApiError(429, "the server is busy")


async def has_a_bug(request):
    return request["missing"]


@pytest.mark.parametrize(
    ("reviewer", "cause", "traceback"),
    [
        (hangs, "it ran out of time", False),
        (is_refused, "the server is busy", False),
        (has_a_bug, "missing", True),
    ],
)
def test_a_failed_review_is_admitted_and_its_cause_is_logged(reviewer, cause, traceback, monkeypatch, caplog):
    async def main():
        async with serving(reviewer) as client:
            answer = await client.post("/steer", json={"request": {"uid": "1", "namespace": "ml"}})
            return (await answer.json())["response"]

    monkeypatch.setattr(admission, "DEADLINE", 0.01)
    assert asyncio.run(main()) == {"uid": "1", "allowed": True}
    assert "failed in the namespace 'ml' and admits unchanged" in caplog.text
    assert cause in caplog.text
    assert ("Traceback" in caplog.text) == traceback
