import asyncio
import dataclasses

import pytest

from sidestep.kube.sources import POLICIES
from sidestep.model.modes import Mode
from sidestep.model.store import Store
from sidestep.runtime.mirror import Mirror
from tests.support import build


def policy(uid, version):
    body = build.policy(mode="Observe")
    body["metadata"] |= {"uid": uid, "resourceVersion": version}
    return body


@pytest.mark.parametrize("seen_by", ["watch", "listing"])
@pytest.mark.parametrize(("made_again", "in_the_end"), [(False, Mode.ENFORCE), (True, Mode.OBSERVE)])
def test_a_deleted_policy_lingers_and_does_not_take_its_successor_along(seen_by, made_again, in_the_end):
    store = Store()
    mirror = Mirror(dataclasses.replace(POLICIES, lingers=0.01), store)

    async def ceilings():
        mirror.on_event("ADDED", policy("first", "1"))
        if seen_by == "watch":
            mirror.on_event("DELETED", policy("first", "2"))
        else:
            mirror.on_page({"metadata": {"resourceVersion": "2"}, "items": []}, first=True)
        at_once = store.ceiling(0)[0]
        if made_again:
            mirror.on_event("ADDED", policy("second", "3"))
        await asyncio.sleep(0.02)
        return at_once, store.ceiling(0)[0]

    assert asyncio.run(ceilings()) == (Mode.OBSERVE, in_the_end)
