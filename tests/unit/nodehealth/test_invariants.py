from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from sidestep.model.base.quantity import ONE
from sidestep.model.crds.nodehealth import BUILT_IN, Result
from sidestep.nodehealth.core.statuses import quarantine_cap
from sidestep.nodehealth.verdict.quarantine import nodes_in, quarantines
from tests.support.fleet import FAILED, GPU, GPU_PROBE, NO_ROOM, PASSED, REFUSED, ZONE, Fleet

NUMBERS = st.integers(0, 17)


class Cluster(RuleBasedStateMachine):
    @initialize(
        nodes=st.sampled_from([1, 2, 3, 6, 12, 18]),
        zones=st.integers(1, 3),
        percent=st.sampled_from([0, 20, 50, 100]),
    )
    def start(self, nodes, zones, percent):
        self.fleet = Fleet(nodes, zones, nodeHealth={"maxQuarantinedPercent": percent})
        self.zones = zones
        self.ever_failing = set()

    def node(self, number):
        names = sorted(node.name for node in self.fleet.store.nodes)
        return names[number % len(names)]

    @rule(
        number=NUMBERS,
        probe=st.sampled_from([BUILT_IN, GPU_PROBE]),
        answer=st.sampled_from([FAILED, FAILED, NO_ROOM, REFUSED]),
    )
    def a_node_breaks(self, number, probe, answer):
        self.fleet.answers[self.node(number), probe] = answer
        if answer is FAILED:
            self.ever_failing.add(self.node(number))
        self.a_pod_fails(number, gpu=probe == GPU_PROBE)

    @rule(number=NUMBERS, results=st.lists(st.sampled_from([FAILED, PASSED]), max_size=8))
    def a_node_flaps(self, number, results):
        self.fleet.answers[self.node(number), BUILT_IN] = list(results)
        if results.count(FAILED) >= 3:
            self.ever_failing.add(self.node(number))
        self.a_pod_fails(number, gpu=False)

    @rule(zone=st.sampled_from(["z0", "z1", None]))
    def a_zone_or_everything_breaks(self, zone):
        for node in list(self.fleet.store.nodes):
            if zone in (None, node.labels[ZONE]):
                self.fleet.break_node(node.name)
                self.ever_failing.add(node.name)
                self.fleet.reject(node.name)
        self.time_passes(2)

    @rule(number=NUMBERS)
    def a_node_is_mended(self, number):
        self.fleet.mend(self.node(number))

    @rule(number=NUMBERS, gpu=st.booleans())
    def a_pod_fails(self, number, gpu):
        self.fleet.reject(self.node(number), requests={GPU: ONE} if gpu else {})
        self.time_passes(1)

    @rule(number=NUMBERS)
    def a_node_comes_or_goes(self, number):
        name = f"n{number}"
        if not self.fleet.store.nodes.named("", name):
            self.fleet.node(name, zone=f"z{number % self.zones}")
        elif len(self.fleet.store.nodes) > 1:
            self.fleet.remove_node(name)
        self.fleet.step()

    @rule(percent=st.sampled_from([0, 20, 100]))
    def the_cap_changes(self, percent):
        self.fleet.policy(nodeHealth={"maxQuarantinedPercent": percent})
        self.fleet.step()

    @rule()
    def the_leader_changes(self):
        self.fleet.restart()

    @rule(seconds=st.sampled_from([0.1, 1, 12, 130]))
    def time_passes(self, seconds):
        self.fleet.run(seconds)

    def in_force(self):
        return quarantines(self.fleet.store, self.fleet.now)

    @invariant()
    def every_quarantine_had_a_passing_control_between_failures(self):
        for quarantine in self.in_force():
            for fault in self.fleet.status(quarantine.name).faults:
                runs = [
                    (r.node, result, at) for r, result, at in self.fleet.probes if r.probe.name == fault.name
                ]
                failed = [
                    at for node, result, at in runs if result is Result.FAILED and quarantine.covers(node)
                ]
                assert any(
                    result is Result.PASSED
                    and not quarantine.covers(node)
                    and failed[0] <= at <= fault.since + 0.01
                    for node, result, at in runs
                )
                assert quarantine.domain or quarantine.name in self.ever_failing

    @invariant()
    def the_cap_holds(self):
        store, in_force = self.fleet.store, self.in_force()
        in_domains = {node.name for q in in_force if q.domain for node in nodes_in(q.domain, store)}
        assert len({q.name for q in in_force if not q.domain} - in_domains) <= quarantine_cap(store)
        assert 2 * len(in_domains) <= len(store.nodes)

    @invariant()
    def one_node_stays(self):
        assert len(self.fleet.quarantined) < len(self.fleet.store.nodes)

    @invariant()
    def probes_are_bounded(self):
        running = [request.node.name for request, *_ in self.fleet._running]
        assert len(set(running)) == len(running) <= 20

    def teardown(self):
        if fleet := getattr(self, "fleet", None):
            fleet.answers.clear()
            relapses = max((record.status.relapses for record in fleet.store.node_health), default=0)
            fleet.run(125 + 10 * 2**relapses + 5)
            assert not fleet.quarantined


TestCluster = Cluster.TestCase
TestCluster.settings = settings(max_examples=80, stateful_step_count=25)
