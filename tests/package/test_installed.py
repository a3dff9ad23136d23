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


def check_jobs(demo):
    shown = demo()
    rows = re.findall(r"^(\w[\w ]+?) +(\d+)/(\d+) +(\d+)", shown, re.MULTILINE)
    assert all(int(running) + int(lost) == int(jobs) for _, running, jobs, lost in rows), shown
    failed = {title: int(lost) for title, _, _, lost in rows}
    assert failed["with Sidestep"] == failed["after the repair"] == failed["on the new nodes"] == 0, shown
    assert failed["without Sidestep"] > 10, shown
    assert re.search(r"more Jobs, [1-9] run on node-3", shown), shown
    assert "DNSFails" in shown and "6 pods went to new-0, and 0 to new-1." in shown, shown


def check_deployment(demo):
    shown = demo("--deployment")
    without = re.search(r"^without Sidestep +\d+/30 +(\d+)", shown, re.MULTILINE)
    helped = re.search(r"^with Sidestep +30/30 +(\d+)", shown, re.MULTILINE)
    assert int(helped[1]) <= 10 < int(without[1]), shown


def test_the_demo_runs_from_a_wheel_and_from_a_git_url(release, tmp_path):
    [wheel] = release.glob("*.whl")
    run(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    programs = tmp_path / "venv/bin"
    # Older pips refuse a git URL without a host.
    git_url = f"git+{ROOT.as_uri()}".replace("file://", "file://localhost")
    installs = ((wheel.as_uri(), "sidestep", check_jobs), (git_url, "kubectl-sidestep", check_deployment))
    for source, program, check in installs:
        run(
            programs / "pip",
            "install",
            "-c",
            ROOT / "constraints.txt",
            f"sidestep[lab] @ {source}",
            cwd=tmp_path,
        )
        check(lambda *flags, program=program: run(programs / program, "demo", *flags, cwd=tmp_path))
        run(programs / "pip", "uninstall", "-y", "sidestep", cwd=tmp_path)
