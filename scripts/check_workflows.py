"""Has actionlint check the GitHub workflows, and shellcheck the scripts in them."""

import subprocess
import sys

from scripts import ROOT
from sidestep.lab.binaries import conda_binaries
from sidestep.model.base.errors import SidestepError

_SPECS = ("actionlint=1.7.12", "shellcheck=0.11.0")


def main() -> None:
    try:
        folder = conda_binaries("-".join(_SPECS).replace("=", "-"), _SPECS)
    except SidestepError as error:
        sys.exit(f"check-workflows: {error}")
    workflows = sorted(ROOT.glob(".github/workflows/*.yaml"))
    sys.exit(subprocess.call([folder / "actionlint", f"-shellcheck={folder / 'shellcheck'}", *workflows]))


if __name__ == "__main__":
    main()
