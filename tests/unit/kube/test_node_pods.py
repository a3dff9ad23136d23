"""Which pods `explain` reads to learn about room and priorities."""

import asyncio

import pytest

from sidestep.kube.node_pods import ReadTrackingStore, read_room
from sidestep.model.cluster.node import Node


class Listings:
    """Serves one pod a node and one pod a page, and counts the pods that it has sent."""

    def __init__(self, priorities, classes=()):
        self.sent, self._priorities = 0, priorities
        self._classes = {"sidestep-probe": -100, **dict(classes)}

    async def pages(self, resource, *, fields, cached=False):
        assert cached == ("spec.nodeName" in fields)
        for number, priority in enumerate(self._priorities):
            if "spec.nodeName" not in fields or f"spec.nodeName=n{number}," in fields:
                self.sent += 1
                meta = {"uid": f"p{number}", "name": f"p{number}", "namespace": "other"}
                spec = {"nodeName": f"n{number}", "priority": priority, "containers": []}
                more = not cached and number + 1 < len(self._priorities)
                yield {"metadata": {"continue": more}, "items": [{"metadata": meta, "spec": spec}]}

    async def items(self, resource):
        return [{"metadata": {"name": name}, "value": value} for name, value in self._classes.items()]


@pytest.mark.parametrize(("full", "wanted", "sent"), [(300, 0, 1), (300, 3, 4), (300, 299, 500)])
def test_nodes_are_read_until_the_decision_asks_for_no_other(full, wanted, sent):
    client, store = Listings([0] * full), ReadTrackingStore()

    def first_empty():
        return next((n for n in range(wanted + 1) if not store.held_on(f"n{n}")), None)

    asyncio.run(read_room(client, store, [0], first_empty))
    assert first_empty() is None
    assert client.sent == sent


@pytest.mark.parametrize(
    ("priority", "classes", "running", "lowest", "sent"),
    [(0, {}, [0] * 9, 0, 0), (0, {"spare": -1}, [0, 0, -1, 0], -1, 3), (0, {"spare": -1}, [0] * 9, 0, 9)],
)
def test_pods_are_searched_for_a_lower_priority_only_if_a_class_allows_one(
    priority, classes, running, lowest, sent
):
    client, store = Listings(running, classes), ReadTrackingStore()
    asyncio.run(read_room(client, store, [priority], lambda: store.lowest_priority))
    assert (store.lowest_priority, client.sent) == (lowest, sent)


@pytest.mark.parametrize(
    ("most_pods", "sent", "nodes_known"),
    [(1000, 20 + 1000, 1000), (600, 20 + 600 + 49, 69), (400, 20 + 49, 69)],
)
def test_a_listing_is_not_begun_where_a_sample_of_nodes_shows_far_too_many_pods(most_pods, sent, nodes_known):
    client, store = Listings([0] * 1000), ReadTrackingStore(most_pods=most_pods)
    names = sorted(f"n{number}" for number in range(1000))
    for name in names:
        store.nodes.put(Node(name=name, uid=name))
    asyncio.run(read_room(client, store, [], lambda: [store.held_on(name) for name in names]))
    assert client.sent == sent
    assert sum(not store.left_unread(name) for name in names) == nodes_known
    assert store.too_many_pods == (most_pods < 1000)


def test_a_search_for_a_lower_priority_stops_at_the_limit():
    client, store = Listings([0] * 9, {"spare": -1}), ReadTrackingStore(most_pods=4)
    for _ in range(2):
        asyncio.run(read_room(client, store, [0], lambda: store.lowest_priority))
    assert (client.sent, store.too_many_pods, store.sampled) == (4, True, False)
