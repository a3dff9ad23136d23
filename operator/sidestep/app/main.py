"""The `sidestep` command: finds the subcommand, and turns a failure into one line and an exit status."""

import importlib
import os
import sys

import click

from sidestep.model.errors import SidestepError
from sidestep.model.record import printable

# Each command, and the module that defines it as `command`.
COMMANDS = {
    "capacity": "sidestep.capacity.commands.capacity",
    "claims": "sidestep.claims.commands",
    "clear": "sidestep.steering.commands.clear",
    "demo": "sidestep.lab.commands.demo",
    "doctor": "sidestep.admin.doctor.command",
    "explain": "sidestep.steering.commands.explain",
    "lab": "sidestep.lab.commands.lab",
    "pause": "sidestep.admin.pause",
    "quota": "sidestep.quota.commands.quota",
    "resume": "sidestep.admin.resume",
    "run": "sidestep.app.run",
    "status": "sidestep.steering.commands.status",
    "uninstall": "sidestep.admin.uninstall",
}


class Commands(click.Group):
    """Imports a command only when it is used, so that reports do not wait for kopf."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = importlib.import_module(COMMANDS[cmd_name]).command
        return command


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(package_name="sidestep")
def sidestep() -> None:
    """Steer workloads off nodes that cannot start their pods."""


def main() -> None:
    try:
        code = sidestep.main(prog_name="sidestep", standalone_mode=False)
        sys.stdout.flush()
    except click.exceptions.NoArgsIsHelpError as error:
        click.echo(error.format_message())
        code = 0
    except click.ClickException as error:
        code = _fail(error.format_message(), error.exit_code)
    except SidestepError as error:
        code = _fail(str(error), 1)
    except (click.Abort, KeyboardInterrupt):
        code = 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        code = 141
    sys.exit(code)


def _fail(message: str, code: int) -> int:
    click.echo(f"sidestep: {printable(message)}", err=True)
    return code
