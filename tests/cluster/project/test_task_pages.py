"""The real API server takes the manifests of the task pages and of examples/, on a new installation."""

import re
import shlex
import subprocess

import pytest
import yaml

from sidestep.model.crds.policy import parse_settings
from tests.support.world import ROOT

STEP = re.compile(
    r"(?m)^```yaml\n(?P<block>(?s:.*?))^```"
    r"|^(?:\$ )?kubectl apply (?P<flags>.*examples/.*)"
    r"|kubectl (?P<patch>patch sidesteppolicy [^`\n]*)"
)


def kubectl(world, *arguments, stdin=None):
    lab = world.lab
    flags = [f"--kubeconfig={lab.kubeconfig}", f"--cache-dir={lab.processes.folder}", "-n", world.namespace]
    command = [lab.plane.binaries / "kubectl", *flags, *arguments]
    result = subprocess.run(command, input=stdin, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def apply(world, *texts):
    """Stores the policies, tries the rest in a dry run, and returns their kinds.

    It leaves out what is no object, such as Helm values, and other projects' kinds, whose CRDs are not here.
    """
    served = {"", *(group["name"] for group in world.kube.call("GET", "/apis")["groups"])}
    policies, others = [], []
    for body in (body for text in texts for body in yaml.safe_load_all(text)):
        if isinstance(body, dict) and {"apiVersion", "kind", "metadata"} <= body.keys():
            group = body["apiVersion"].rpartition("/")[0]
            body["metadata"].pop("namespace", None)
            if "sidestep" in group:
                policies.append(body)
            elif group in served:
                others.append(body)
    for bodies, dry_run in ((policies, "none"), (others, "server")):
        if bodies:
            flags = ["--validate=strict", f"--dry-run={dry_run}"]
            kubectl(world, "apply", *flags, "-f", "-", stdin=yaml.safe_dump_all(bodies))
    for policy in policies:
        parse_settings(policy["spec"])
    return {body["kind"] for body in policies + others}


def follow(world, page):
    """Takes the page's steps in order, starting with no policy, and returns the kinds that it applied."""
    kinds = set()
    world.kube.delete("SidestepPolicy")
    for block, flags, patch in STEP.findall(page):
        kinds |= apply(world, block, *((ROOT / path).read_text() for path in re.findall(r"-f (\S+)", flags)))
        if patch:
            kubectl(world, *shlex.split(patch))
    return kinds


def test_every_manifest_is_accepted(world):
    in_pages = {kind for page in ROOT.glob("docs/*.md") for kind in follow(world, page.read_text())}
    assert {"SidestepPolicy", "Deployment", "Job"} <= in_pages
    in_examples = apply(world, *(path.read_text() for path in ROOT.glob("examples/**/*.yaml")))
    assert {"SidestepPolicy", "Pod", "HorizontalPodAutoscaler"} <= in_examples

    with pytest.raises(AssertionError, match="not found"):
        follow(world, """kubectl patch sidesteppolicy default --type merge -p '{"spec": {}}'""")
    with pytest.raises(AssertionError, match="unknown field"):
        apply(world, (ROOT / "examples/trial-in-observe.yaml").read_text().replace("mode:", "mood:"))
