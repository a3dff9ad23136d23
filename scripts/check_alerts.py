"""Checks the alerts and the dashboard's queries with promtool, and the example route with amtool."""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import yaml

from scripts import ROOT, dashboard
from scripts.debian import debian_packages, run
from sidestep.model.base.errors import SidestepError

RULES = ROOT / "manifests/chart/files/alerts.yaml"
TESTS = ROOT / "tests/data/alerts-test.yaml"
ROUTE = ROOT / "examples/alertmanager/alertmanager.yaml"
_NODE_ALERT = "SidestepNodeQuarantined"


def _program(name: str, package: str) -> str | Path:
    # conda-forge's prometheus comes without promtool.
    return shutil.which(name) or debian_packages(name, [package]) / "usr/bin" / name


def check_rules(folder: Path) -> None:
    promtool = _program("promtool", "prometheus")
    queries = [p.query.replace("$__rate_interval", "5m") for row in dashboard.ROWS.values() for p in row]
    rules = [{"record": f"panel_{index}", "expr": query} for index, query in enumerate(queries)]
    (panels := folder / "panels.yaml").write_text(
        json.dumps({"groups": [{"name": "panels", "rules": rules}]})
    )
    for arguments in (["check", "rules", str(RULES), str(panels)], ["test", "rules", str(TESTS)]):
        if code := subprocess.run([promtool, *arguments]).returncode:
            sys.exit(code)


def check_routing(amtool: str | Path) -> None:
    """Check that every alert which does more than inform reaches the receiver, and nobody else's does."""
    rules = yaml.safe_load(RULES.read_text())["groups"][0]["rules"]
    alerts = {rule["alert"]: rule["labels"]["severity"] for rule in rules} | {"KubeNodeNotReady": "warning"}
    for name, severity in alerts.items():
        wanted = "sidestep" if name.startswith("Sidestep") and severity != "info" else "default"
        flags = [f"--config.file={ROUTE}", f"--verify.receivers={wanted}"]
        run([amtool, "config", "routes", "test", *flags, f"alertname={name}", f"severity={severity}"])


def check_message(amtool: str | Path, folder: Path) -> None:
    """Render the alerts that promtool has just fired, and compare the message with the example's comment."""
    cases = (
        case
        for test in yaml.safe_load(TESTS.read_text())["tests"]
        for case in test.get("alert_rule_test", ())
    )
    fired = [alert for case in cases if case["alertname"] == _NODE_ALERT for alert in case["exp_alerts"]]
    alerts = [
        {"status": "firing", "labels": a["exp_labels"], "annotations": a["exp_annotations"]} for a in fired
    ]
    (data := folder / "data.json").write_text(
        json.dumps({"groupLabels": {"alertname": _NODE_ALERT}, "alerts": alerts})
    )
    (slack,) = yaml.safe_load(ROUTE.read_text())["receivers"][-1]["slack_configs"]
    flags = [f"--template.glob={folder}/*.tmpl", f"--template.data={data}"]
    text = f"--template.text={slack['title']}\n{slack['text']}"
    print(message := run([amtool, "template", "render", *flags, text]))
    title, first, *others = message.splitlines()
    if title != _NODE_ALERT or f"#   {first}\n" not in ROUTE.read_text() or 1 + len(others) != len(fired):
        raise SidestepError(f"that is not the message that {ROUTE.name} shows, with one line for each alert")


def main() -> None:
    try:
        with tempfile.TemporaryDirectory() as folder:
            check_rules(Path(folder))
            amtool = _program("amtool", "prometheus-alertmanager")
            print(run([amtool, "check-config", ROUTE]))
            check_routing(amtool)
            check_message(amtool, Path(folder))
    except SidestepError as error:
        sys.exit(f"check-alerts: {error}")


if __name__ == "__main__":
    main()
