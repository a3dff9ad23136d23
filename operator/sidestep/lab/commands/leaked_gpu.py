"""`sidestep lab leaked-gpu` runs the leaked GPU scenario on a lab of its own."""

import click

from sidestep.cli.output import say


@click.command("leaked-gpu")
def command() -> None:
    """Leak a GPU on a local cluster, and watch Sidestep bring it back."""
    from sidestep.lab.cluster import start_lab  # Slow to import, and `--help` has no need of it.
    from sidestep.lab.leaked_gpu import LeakedGpu

    say("Starting a real control plane, with one simulated node that has one GPU.")
    with start_lab() as lab:
        LeakedGpu(lab, say).play()
