"""`sidestep demo` runs the demo's scenario on a lab, and shows its progress."""

import click
from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

from sidestep.cli.output import console, print_table, say
from sidestep.lab import faults, story
from sidestep.lab.cluster import start_lab, webhook_flag
from sidestep.model.errors import SidestepError


@click.command("demo")
def command() -> None:
    """Show one Deployment on a broken local cluster, without and then with Sidestep."""
    say("Starting a real Kubernetes control plane on loopback, with simulated kubelets.")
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
            results[title] = _show(story.Act(lab, opted_in=opted_in), console())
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


def _show(act: story.Act, out: Console) -> story.Scene:
    scene, told = story.Scene(), 0.0
    if out.is_terminal:
        with Live(console=out, auto_refresh=False) as live:
            for scene in act.play():
                live.update(_picture(scene), refresh=True)
        return scene
    for scene in act.play():
        if scene.seconds >= told + 3 or scene.recovered:
            told = scene.seconds
            say(f"  {scene.seconds:4.1f} s: {scene.total_running} running, {scene.total_failed} failed")
    return scene


def _picture(scene: story.Scene) -> Table:
    grid = Table.grid(padding=(0, 1))
    for node in story.NODES:
        failed = scene.failed[node]
        marks = Text("o" * scene.running[node], "green") + Text("x" * min(failed, 40), "red")
        grid.add_row(f"  {node}", marks + Text(f" {failed} failed" if failed else "", "red"))
    grid.add_row(f"  {scene.seconds:.1f} s", f"{scene.total_running} of {story.REPLICAS} running")
    return grid
