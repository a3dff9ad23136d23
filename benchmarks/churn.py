"""An hour of workloads coming, failing and going on nodes that break and mend, and then a quiet cluster."""

import itertools
import os
import statistics
import time

from benchmarks.rig import Row, idle_share, megabytes, rig
from sidestep.lab.faults import EXIT_CODE, RUN_FOR
from tests.support import build
from tests.support.world import metric

MINUTES = int(os.environ.get("CHURN_MINUTES", "60"))
# Seconds between rounds, each of one Deployment and one Job, and how many rounds a Deployment lives.
EVERY, ALIVE = 3, 10
NODES, PROGRAMS, QUIET = 10, 200, 60
# Each node fault lasts this many rounds, and the next goes to another node.
FAULTS, FAULT_ROUNDS = ("reject", "no-ip", "sysctl"), 20
ANNOTATIONS = {**build.STEER, "sidestep.dev/quota": "enforce"}


def submit(kube, number):
    ending = {RUN_FOR: "2", EXIT_CODE: "1" if number % 7 == 0 else "0"}
    once = {"backoffLimit": 0, "ttlSecondsAfterFinished": 20}
    for body in (
        build.deployment(f"w{number}", 3, ANNOTATIONS),
        build.job(f"j{number}", ANNOTATIONS, job_spec=once, pod_annotations=ending),
    ):
        body["spec"]["template"]["spec"]["containers"][0]["image"] = f"app-{number % PROGRAMS}:{number}"
        kube.create(body)
    kube.delete("Deployment", f"w{number - ALIVE}")


def settle(world):
    """Waits until every avoidance and quarantine has ended. Returns False if one lasts ten minutes."""
    kube, deadline = world.kube, time.monotonic() + 600
    while time.monotonic() < deadline:
        time.sleep(5)
        states = {record.get("status", {}).get("state") for record in kube.list("NodeHealth")}
        avoiding = any(detour["status"]["nodes"] for detour in kube.list("Detour"))
        if states <= {"Healthy"} and not (avoiding or kube.list("Job") or kube.list("QuotaLedger")):
            time.sleep(15)  # ClusterCapacity may be one write behind.
            return True
    return False


def run():
    # Events leave the Store when they expire, which is after an hour by default.
    with rig(api_flags=["--event-ttl=3m"]) as world:
        kube = world.kube
        world.nodes(NODES)
        kube.create(build.policy(avoidFor="10s", stuckAfter="5s", eviction={"maxPerMinute": 600}))
        kube.create(
            {"kind": "ResourceQuota", "metadata": {"name": "team"}, "spec": {"hard": {"cpu": "1000"}}}
        )
        operator = world.operator()
        pid = operator.process.pid
        idle = idle_share(pid, QUIET / 2)
        started, memory, samples, mapped = time.monotonic(), [], [], 0.0
        for number in itertools.count():
            turn, rest = divmod(number, FAULT_ROUNDS)
            if not rest:
                world.lab.mend_node(f"n{(turn - 1) % NODES}")
                world.lab.break_node(f"n{turn % NODES}", FAULTS[turn % len(FAULTS)])
            submit(kube, number)
            # The kernel may drop the pages of mapped files at any time, which would hide growth.
            mapped = max(mapped, megabytes(pid, "RssFile"))
            samples.append(megabytes(pid, "RssAnon") + mapped)
            if time.monotonic() > started + 60 * (len(memory) + 1):
                memory.append(statistics.median(samples))
                samples.clear()
                print(f"minute {len(memory)}: {memory[-1]:.1f} MB", flush=True)
                if len(memory) == MINUTES:
                    break
            time.sleep(max(0, started + EVERY * (number + 1) - time.monotonic()))
        failures, probes = (metric(operator, f"sidestep_{name}_total") for name in ("pod_failures", "probes"))
        world.lab.mend_node(f"n{turn % NODES}")
        settled = settle(world)
        before = len(world.calls())
        after = idle_share(pid, QUIET)
        writes = [call for call in world.calls()[before:] if call[0] not in ("get", "list")]
        unanswered = metric(operator, "sidestep_webhook_failures_total")
        stops = metric(operator, "sidestep_steering_refusals_total")
        # The lab takes its logs with it, so show what went wrong.
        tracebacks = operator.log.read_text().split("Traceback")[1:]
        print(*(f"Traceback{text[:3000]}" for text in tracebacks[:5]), sep="\n")
    half, last = memory[MINUTES // 2 - 1], memory[-1]
    yield Row(
        f"Churn: {2 * (number + 1):,} workloads, {turn + 1} node faults, "
        f"{failures:.0f} failures, {probes:.0f} probes",
        f"minute {MINUTES}: {last:.1f} MB ({last / half:.3f}x)",
        f"minute {MINUTES // 2}: {half:.1f} MB",
        "within 5%",
        last <= 1.05 * half,
    )
    slope = statistics.linear_regression(range(MINUTES - MINUTES // 2), memory[MINUTES // 2 :]).slope
    yield Row("  its trend in the second half", f"{slope:+.2f} MB a minute")
    yield Row("  reviews that failed or ran out of time", f"{unanswered:.0f}", "", "none", not unanswered)
    yield Row("  times that steering stopped, with no rule against it", f"{stops:.0f}", "", "none", not stops)
    yield Row("  errors logged with a traceback", str(len(tracebacks)), "", "none", not tracebacks)
    yield Row(
        "  CPU afterwards", f"{after:.2%} of a core", f"before: {idle:.2%}", "at most 2x", after <= 2 * idle
    )
    found = f"{len(writes)} {sorted(set(writes)) or ''}{'' if settled else ' (never settled)'}".strip()
    yield Row(f"  writes in {QUIET} quiet seconds, bar the Lease", found, "", "none", settled and not writes)
