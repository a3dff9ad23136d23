"""How many round trips it takes to follow a pod's owners, on the fake clock."""

import msgspec

from sidestep.kube.owners import Owners
from sidestep.kube.resources import Resource
from sidestep.model.base.record import Ref
from tests.support.clock import FakeClock

REPLICA_SET = Ref("apps/v1", "ReplicaSet", "web-1", "web-1")
WEB, OTHER = (Ref("apps/v1", "Deployment", name, name) for name in ("web", "other"))


class Api:
    """Takes a second for each request. `controllers` has every object that exists."""

    def __init__(self):
        self.clock = FakeClock()
        self.controllers = {"web-1": WEB, "web": None, "other": None}

    async def find(self, api_version, kind):
        await self.clock.sleep(1)
        return Resource("apps", "v1", f"{kind.lower()}s", kind)

    async def get(self, resource, namespace, name, *, metadata_only):
        await self.clock.sleep(1)
        if name not in self.controllers:
            return None
        above = self.controllers[name]
        references = [{**msgspec.to_builtins(above), "controller": True}] if above else []
        return {"metadata": {"uid": name, "ownerReferences": references}}


def follow(api, owners):
    """Returns the readable owners after two idle minutes, and the round trips that they took."""

    async def timed():
        await api.clock.sleep(120)
        began = api.clock.elapsed
        chain = await owners.chain("ns", REPLICA_SET)
        return [owner.ref for owner in chain if owner.readable], round(api.clock.elapsed - began)

    return api.clock.run(timed())


def test_a_known_chain_is_read_again_in_one_round_trip():
    owners = Owners(api := Api())
    assert follow(api, owners) == ([REPLICA_SET, WEB], 4)
    assert follow(api, owners) == ([REPLICA_SET, WEB], 1)


def test_an_owner_that_has_been_adopted_leads_to_its_new_controller():
    owners = Owners(api := Api())
    follow(api, owners)
    api.controllers["web-1"] = OTHER
    assert follow(api, owners) == ([REPLICA_SET, OTHER], 2)


def test_a_kind_is_discovered_again_once_an_object_of_it_was_not_found():
    owners = Owners(api := Api())
    follow(api, owners)
    del api.controllers["web"]
    assert follow(api, owners) == ([REPLICA_SET], 1)
    api.controllers["web"] = None
    assert follow(api, owners) == ([REPLICA_SET, WEB], 2)
