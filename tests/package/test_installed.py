"""The product as a user installs it: outside the checkout, from a wheel and from a git URL."""

import os
import re
import subprocess
import sys

from tests.support.world import ROOT


def run(*command, cwd):
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_the_demo_runs_from_a_wheel_and_from_a_git_url(tmp_path):
    run(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT, cwd=tmp_path)
    [wheel] = tmp_path.glob("*.whl")
    run(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    programs = tmp_path / "venv/bin"
    # Older pips refuse a git URL without a host.
    git_url = f"git+{ROOT.as_uri()}".replace("file://", "file://localhost")
    for source, program in ((wheel.as_uri(), "sidestep"), (git_url, "kubectl-sidestep")):
        run(
            programs / "pip",
            "install",
            "-c",
            ROOT / "constraints.txt",
            f"sidestep[lab] @ {source}",
            cwd=tmp_path,
        )
        shown = run(programs / program, "demo", cwd=tmp_path)
        without = re.search(r"^without Sidestep +\d+/30 +(\d+)", shown, re.MULTILINE)
        helped = re.search(r"^with Sidestep +30/30 +(\d+)", shown, re.MULTILINE)
        assert int(helped[1]) <= 10 < int(without[1]), shown
        run(programs / "pip", "uninstall", "-y", "sidestep", cwd=tmp_path)
