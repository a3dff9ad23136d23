"""An hour of workloads coming, failing and going on nodes that break and mend, and then a quiet cluster.

At the end every cache of that operator is filled to its limit, which a real cluster may take weeks to do.
"""

import collections
import json
import os
import re
import statistics
import time
from pathlib import Path

from benchmarks import caches
from benchmarks.rig import Row, idle_share, megabytes, rig
from sidestep.lab.faults import EXIT_CODE, RUN_FOR
from sidestep.model.base.errors import SidestepError
from tests.support import build
from tests.support.kube import Refused, eventually
from tests.support.world import ROOT, metric, with_fault

MINUTES = int(os.environ.get("CHURN_MINUTES", "60"))
LEVEL = 1.01
# Seconds between rounds, each of one Deployment and one Job, and how many rounds a Deployment lives.
EVERY, ALIVE = 3, 10
NODES, PROGRAMS = 10, 200
# In seconds. Each node relapses five times, so its last release takes up to 320 s of passes.
QUIET, SETTLES_WITHIN = 60, 500
# Each lasts a minute, and the next goes to another node.
FAULTS = ("reject", "dns", "sysctl", "no-ip", "runtime")
PARTS = ("the C heap, with TLS buffers", "the arenas of Python's small objects, and the rest", "mapped files")
ANNOTATIONS = {**build.STEER, "sidestep.dev/quota": "enforce"}


def submit(kube, number, broken):
    """Every other Job prefers the broken node, every seventh fails by itself, and every tenth is a gang."""
    ending = {RUN_FOR: "2", EXIT_CODE: "1" if number % 7 == 0 else "0"}
    pods = 1 if number % 10 else 3
    once = {"backoffLimit": 0, "ttlSecondsAfterFinished": 20, "parallelism": pods, "completions": pods}
    drawn = {"affinity": preferring(broken)} if number % 2 else {}
    for body in (
        build.deployment(f"w{number}", 3, ANNOTATIONS),
        build.job(f"j{number}", ANNOTATIONS, job_spec=once, pod_annotations=ending, **drawn),
    ):
        body["spec"]["template"]["spec"]["containers"][0]["image"] = f"app-{number % PROGRAMS}:{number}"
        kube.create(body)
    kube.delete("Deployment", f"w{number - ALIVE}")


def preferring(node):
    term = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}
    terms = [{"weight": 100, "preference": term}]
    return {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": terms}}


def settle(world):
    """Waits until every avoidance and quarantine has ended. Returns False if one lasts too long."""
    kube, deadline = world.kube, time.monotonic() + SETTLES_WITHIN
    while time.monotonic() < deadline:
        time.sleep(5)
        states = {record.get("status", {}).get("state") for record in kube.list("NodeHealth")}
        avoiding = any(detour.get("status", {}).get("nodes") for detour in kube.list("Detour"))
        if states <= {"Healthy"} and not (avoiding or kube.list("Job") or kube.list("QuotaLedger")):
            time.sleep(15)  # ClusterCapacity may be one write behind.
            return True
    return False


class Churn:
    """An operator that `benchmarks.caches` runs in, and the load on it."""

    def __init__(self, world):
        self.world, self.rounds, self.missed = world, 0, 0
        self._broken, self._mapped = None, 0.0
        self._answers = world.lab.kubeconfig.with_name("caches.jsonl")
        self._answers.touch()
        code = f"import sys\nsys.path.append({str(ROOT)!r})\nfrom benchmarks import caches\n"
        self.operator = world.operator(entry=with_fault(f"{code}caches.install({str(self._answers)!r})"))
        self.pid = self.operator.process.pid

    def ask(self, question):
        def answers():
            return self._answers.read_text().split("\n")[:-1]

        before = len(answers())
        self.operator.process.send_signal(question)
        answer = json.loads(eventually(lambda: answers()[before:], 600)[0])
        assert answer, self.operator.log.read_text()[-3000:]
        return answer

    def mend(self):
        if self._broken:
            self.world.lab.mend_node(self._broken)

    def minute(self, number, until):
        """Breaks the next node, submits workloads until that time, and returns the samples of the memory."""
        node, samples = f"n{number % NODES}", [self._memory()]
        while (began := time.monotonic()) < until:
            try:
                if node != self._broken:
                    self.mend()
                    self.world.lab.break_node(node, FAULTS[number % len(FAULTS)])
                    self._broken = node
                self.rounds += 1
                submit(self.world.kube, self.rounds, node)
            except (OSError, Refused, SidestepError) as error:  # A slow moment must not cost the whole hour.
                self.missed += 1
                print(f"a round was missed: {error}", flush=True)
            samples.append(self._memory())
            time.sleep(max(0, began + EVERY - time.monotonic()))
        return samples

    def _memory(self):
        """Returns the megabytes of each of PARTS."""
        # The kernel may drop the pages of mapped files at any time, which would hide growth.
        self._mapped = max(self._mapped, megabytes(self.pid, "RssFile"))
        maps = Path(f"/proc/{self.pid}/smaps").read_text()
        c_heap = sum(map(int, re.findall(r"\[heap\]\n(?:.*\n)*?Rss: +(\d+)", maps))) * 1024 / 1e6
        return c_heap, megabytes(self.pid, "RssAnon") - c_heap, self._mapped


def under_load(churn):
    started, minutes, memory, entries = time.monotonic(), [], [], []
    for minute in range(MINUTES):
        minutes.append(churn.minute(minute, started + 60 * (minute + 1)))
        memory.append(statistics.median(map(sum, minutes[-1])))
        entries.append({place: count for place, (count, _) in churn.ask(caches.COUNT).items()})
        print(f"minute {minute + 1}: {memory[-1]:.1f} MB, {sum(entries[-1].values()):,} cached", flush=True)
    middle = MINUTES // 2
    # Each is the median of one turn through the faults, which need different amounts while they last.
    half, last = (statistics.median(memory[:end][-len(FAULTS) :]) for end in (middle, MINUTES))
    yield Row(
        f"Churn: {2 * churn.rounds:,} workloads, {MINUTES} node faults, {churn.missed} rounds missed",
        f"minute {MINUTES}: {last:.1f} MB ({last / half:.3f}x)",
        f"minute {middle}: {half:.1f} MB",
        "under 1%",
        last < LEVEL * half,
    )
    slope = statistics.linear_regression(range(middle - 1, MINUTES), memory[middle - 1 :]).slope
    yield Row("  its trend in the second half", f"{slope:+.3f} MB a minute")
    for index, part in enumerate(PARTS):
        sizes = [statistics.median(sample[index] for sample in samples) for samples in minutes]
        half, last = (statistics.median(sizes[:end][-len(FAULTS) :]) for end in (middle, MINUTES))
        yield Row(f"  {part}", f"{last:.1f} MB ({last - half:+.1f})", f"{half:.1f} MB")
    grown = collections.Counter(entries[-1]) - collections.Counter(entries[middle - 1])
    print("caches that grew in the second half:", dict(grown.most_common()))
    before, after = (sum(entries[at].values()) for at in (middle - 1, -1))
    yield Row("  entries in its caches", f"minute {MINUTES}: {after:,}", f"minute {middle}: {before:,}")
    work = {
        "failures": metric(churn.operator, "sidestep_pod_failures_total"),
        "probes": metric(churn.operator, "sidestep_probes_total"),
        "check pods": metric(churn.operator, "sidestep_checks_total", check="dns"),
        "free retries": metric(churn.operator, "sidestep_free_retries_total"),
    }
    done = ", ".join(f"{count:,.0f} {what}" for what, count in work.items())
    yield Row("  its work", done, "", "some of each", all(work.values()))


def stored_writes(world):
    """The operator's writes by verb and resource, less the reviews and dry runs that test its rights."""
    dry = (entry for entry in world.audited() if "dryRun=" in entry["requestURI"])
    dry_runs = collections.Counter((entry["verb"], entry["objectRef"]["resource"]) for entry in dry)
    calls = (call for call in world.calls() if call[1] != "selfsubjectaccessreviews")
    return collections.Counter(call for call in calls if call[0] not in ("get", "list")) - dry_runs


def afterwards(churn, idle):
    world, operator = churn.world, churn.operator
    churn.mend()
    settled = settle(world)
    before = stored_writes(world)
    after = idle_share(churn.pid, QUIET)
    writes = list((stored_writes(world) - before).elements())
    unanswered = metric(operator, "sidestep_webhook_failures_total")
    stops = metric(operator, "sidestep_steering_refusals_total")
    # The lab takes its logs with it, so show what went wrong.
    tracebacks = operator.log.read_text().split("Traceback")[1:]
    print(*(f"Traceback{text[:3000]}" for text in tracebacks[:5]), sep="\n")
    yield Row("  reviews that failed or ran out of time", f"{unanswered:.0f}", "", "none", not unanswered)
    yield Row("  times that steering stopped, with no rule against it", f"{stops:.0f}", "", "none", not stops)
    yield Row("  errors logged with a traceback", str(len(tracebacks)), "", "none", not tracebacks)
    yield Row(
        "  CPU afterwards", f"{after:.2%} of a core", f"before: {idle:.2%}", "at most 2x", after <= 2 * idle
    )
    found = f"{len(writes)} {sorted(set(writes)) or ''}{'' if settled else ' (never settled)'}".strip()
    yield Row(f"  writes in {QUIET} quiet seconds, bar the Lease", found, "", "none", settled and not writes)


def with_full_caches(churn):
    found = churn.ask(caches.FILL)
    print("megabytes that filling added:", {place: round(added, 1) for place, added in found["added"]})
    print("caches that had no entry to copy:", found["unused"])
    counts, (before, *_, full, again) = found["counts"], found["memory"]
    short = sorted(place for place, (count, limit) in counts.items() if count < 0.99 * limit)
    yield Row(
        "  caches filled to their limits",
        f"{len(counts) - len(short)} of {len(counts)} {short or ''}".strip(),
        f"with stand-ins for entries: {len(found['unused'])}",
        "all",
        not short,
    )
    yield Row(
        "  heap with all of them full, once every entry is replaced",
        f"{again:.1f} MB ({again / full:.3f}x)",
        f"full: {full:.1f} MB; before filling: {before:.1f} MB",
        "under 1%",
        again < LEVEL * full,
    )


def run():
    # Events leave the Store when they expire, which is after an hour by default.
    with rig(api_flags=["--event-ttl=3m"]) as world:
        world.nodes(NODES)
        world.set_policy(
            avoidFor="10s", stuckAfter="5s", eviction={"maxPerMinute": 600}, nodeHealth={"sweepEvery": "10m"}
        )
        world.kube.create(
            {"kind": "ResourceQuota", "metadata": {"name": "team"}, "spec": {"hard": {"cpu": "1000"}}}
        )
        churn = Churn(world)
        idle = idle_share(churn.pid, QUIET / 3)
        yield from under_load(churn)
        # A sweep's pods are writes of a quiet cluster too.
        world.set_policy(nodeHealth={"sweepEvery": "0s"})
        yield from afterwards(churn, idle)
        yield from with_full_caches(churn)
