"""`sidestep demo` runs the demo's scenario on a lab, and shows its progress."""

from collections.abc import Iterator

import click
from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

from sidestep.cli.output import console, print_table, say
from sidestep.lab import faults, job_story, new_node_story, story
from sidestep.lab.cluster import Lab, start_lab, webhook_flag
from sidestep.model.base import names
from sidestep.model.base.errors import SidestepError
from sidestep.model.crds.nodehealth import State
from sidestep.nodehealth.verdict.wording import cause


@click.command("demo")
@click.option(
    "--deployment", is_flag=True, help="Only compare one Deployment of 30 replicas, without and with it."
)
@click.option(
    "--fault",
    type=click.Choice(job_story.FAULTS),
    default="reject",
    help="What is wrong with the Jobs' bad node. Only reject is followed by the new nodes.",
)
def command(*, deployment: bool = False, fault: str = "reject") -> None:
    """Show Jobs on a broken local cluster without and with Sidestep, the repair, and a bad new node."""
    if deployment and fault != "reject":
        raise click.UsageError("--fault is for the Jobs, and cannot be used with --deployment")
    say("Starting a real Kubernetes control plane on loopback, with simulated kubelets.")
    if deployment:
        _show_deployment()
    else:
        _show_jobs(fault)


def _show_jobs(fault: str) -> None:
    count, bad, results = job_story.JOBS, story.BAD_NODE, {}
    gpus = int(fault == "gpu-compute")
    with start_lab() as lab:
        story.set_stage(lab, fault, gpus=8 * gpus)
        say(f"{len(story.NODES)} nodes are Ready, but {bad} {faults.FAULTS[fault].summary}.")
        say("")
        say(f"{count} Jobs arrive, each with one pod and no retry. Without Sidestep:")
        first = job_story.JobStream(lab, "without", count, opted_in=False, gpus=gpus)
        results["without Sidestep"] = count, _show(first.play(), count, console())
        first.remove()

        lab.start_operator(webhook_flag())
        story.await_webhook(lab)
        say("")
        say(f"The same with Sidestep, in a namespace annotated {names.STEERING}=enforce:")
        second = job_story.JobStream(lab, "with", count, opted_in=True, gpus=gpus)
        results["with Sidestep"] = count, _show(second.play(), count, console())
        status = job_story.await_state(lab, State.QUARANTINED)
        incident, controls = status.incidents[0], " and ".join(sorted(status.faults[0].controls))
        delay = incident.since - incident.first_failure
        say(f"  {bad} was quarantined {delay:.1f} s after its first failure: {status.reason}.")
        say(f"  Sidestep's own probe failed there, and passed on {controls}.")
        say(f"  Pods that {bad} never started, replaced at no cost to their Jobs: {second.free_retries()}.")

        say("")
        say(f"{bad} is repaired and rebooted. Nobody tells Sidestep.")
        seconds, more = job_story.repair(lab), job_story.JOBS_AFTER_REPAIR
        *_, after = job_story.JobStream(lab, "after", more, opted_in=True, gpus=gpus).play()
        results["after the repair"] = more, after
        say(
            f"  It is released after {seconds:.1f} s. Of {more} more Jobs, {after.running[bad]} run on {bad}."
        )
        if fault == "reject":
            results["on the new nodes"] = new_node_story.JOBS, _show_new_nodes(lab)
    say("")
    print_table(
        ["", "JOBS RUNNING", "JOBS FAILED"],
        [[title, f"{s.total_running}/{jobs}", str(s.total_failed)] for title, (jobs, s) in results.items()],
    )
    # A Job whose program has started and failed is charged, unless its owner lets it run twice.
    if fault in job_story.NEVER_STARTS and results["with Sidestep"][1].total_running < count:
        raise SidestepError("not every Job ran with Sidestep")


def _show_new_nodes(lab: Lab) -> story.Scene:
    good, bad, count = new_node_story.GOOD_NODE, new_node_story.BAD_NODE, new_node_story.JOBS
    say("")
    say(f"{count} Jobs wait for new nodes. Two join with Sidestep's start-up taint, and {bad} has no DNS.")
    outcome = new_node_story.play(lab)
    say(f"  {bad} was quarantined {outcome.seconds:.1f} s after it joined ({cause(outcome.reason)}).")
    say(f"  {outcome.placed[good]} pods went to {good}, and {outcome.placed[bad]} to {bad}.")
    if outcome.placed[bad] or outcome.scene.total_running < count:
        raise SidestepError(f"not every Job ran on {good}")
    return outcome.scene


def _show_deployment() -> None:
    with start_lab() as lab:
        story.set_stage(lab)
        lab.start_operator(webhook_flag())
        story.await_webhook(lab)
        say(f"{len(story.NODES)} nodes are Ready, but {story.BAD_NODE} {faults.FAULTS['reject'].summary}.")
        results = {}
        for title, opted_in in (("without Sidestep", False), ("with Sidestep", True)):
            annotation = "sidestep.dev/steering: enforce" if opted_in else "no annotation"
            say("")
            say(f"A Deployment of {story.REPLICAS} replicas, {title} ({annotation}):")
            results[title] = _show(story.Act(lab, opted_in=opted_in).play(), story.REPLICAS, console())
        for line in story.remembered(lab):
            say(f"  {line}")
    say("")
    print_table(
        ["", "RUNNING", "FAILED PODS", "TIME"],
        [
            [title, f"{s.total_running}/{story.REPLICAS}", str(s.total_failed), _time(s)]
            for title, s in results.items()
        ],
    )
    if not results["with Sidestep"].recovered:
        raise SidestepError("the workload did not recover")


def _time(scene: story.Scene) -> str:
    return f"{scene.seconds:.1f} s" if scene.recovered else f"gave up after {scene.seconds:.0f} s"


def _show(scenes: Iterator[story.Scene], wanted: int, out: Console) -> story.Scene:
    """Return the last scene. A terminal shows each one as it comes, and a pipe gets only the result."""
    if out.is_terminal:
        with Live(console=out, auto_refresh=False) as live:
            for scene in scenes:
                live.update(_picture(scene, wanted), refresh=True)
    else:
        *_, scene = scenes
        say(f"  After {scene.seconds:.1f} s, {scene.total_running} run and {scene.total_failed} have failed.")
    return scene


def _picture(scene: story.Scene, wanted: int) -> Table:
    grid = Table.grid(padding=(0, 1))
    for node in story.NODES:
        failed = scene.failed[node]
        marks = Text("o" * scene.running[node], "green") + Text("x" * min(failed, 40), "red")
        grid.add_row(f"  {node}", marks + Text(f" {failed} failed" if failed else "", "red"))
    grid.add_row(f"  {scene.seconds:.1f} s", f"{scene.total_running} of {wanted} running")
    return grid
