"""Drives every page in Chromium against the lab."""

import json
import os
import re
from pathlib import Path

import yaml
from playwright.sync_api import expect

from tests.support import build
from tests.support.dra import Dra
from tests.support.health import prefers
from tests.support.kube import eventually
from tests.support.ui import running_ui
from tests.support.world import token_of

LISTS = ("/", "/report", "/workloads", "/capacity", "/quotas", "/claims")
CRD = "CustomResourceDefinition"
MARKUP = '<img src=x onerror="document.title=1"><script>document.title=1</script>'


def look(tab, name):
    """The page fits a desktop and a phone without scrolling sideways, and has a dark form."""
    backgrounds = set()
    for width, scheme in ((390, "light"), (1280, "dark"), (1280, "light")):
        tab.set_viewport_size({"width": width, "height": 800})
        tab.emulate_media(color_scheme=scheme)
        assert tab.evaluate("document.documentElement.scrollWidth") <= width, (name, width)
        backgrounds.add(tab.evaluate("getComputedStyle(document.body).backgroundColor"))
        if folder := os.environ.get("SIDESTEP_SCREENSHOTS"):
            tab.screenshot(path=Path(folder, f"{name}-{width}-{scheme}.png"), full_page=True)
    assert len(backgrounds) == 2


def main(tab):
    return tab.locator("main")


def follow(tab, name):
    tab.get_by_role("navigation", name="Pages").get_by_role("link", name=name).click()
    expect(tab.get_by_role("heading", level=1)).to_have_text(name)


def tile(tab, node, state):
    return tab.get_by_role("link", name=f"{node}: {state}", exact=True)


def command(world, *arguments):
    return json.loads(world.cli(*arguments, "-o", "json").stdout)


def test_a_broken_node_turns_every_page_shows_it_and_a_mended_one_returns(world, kube, tab):
    for number in range(18):
        world.lab.add_node(f"node-{number}", zone=f"zone-{'abc'[number % 3]}", gpus=4)
    kube.patch("Node", "node-5", {"spec": {"unschedulable": True}})
    kube.annotate("Namespace", world.namespace, build.STEER)
    quota = {"hard": {"pods": "20", "requests.cpu": "30"}}
    kube.create({"kind": "ResourceQuota", "metadata": {"name": "team"}, "spec": quota})
    dra = Dra(world)
    dra.gpus.add("node-1", 1)
    dra.run("trainer")
    world.operator()
    with running_ui(world.lab.kubeconfig) as site:
        tab.goto(site.printed)
        tile(tab, "node-0", "Healthy").focus()
        world.lab.break_node("node-0")
        affinity = prefers("kubernetes.io/hostname", "node-0")
        kube.create(build.deployment("web", 6, affinity=affinity, requests={"cpu": "2", "memory": "6Gi"}))
        # With no reload, and the focus stays on the node although it is drawn anew.
        expect(tile(tab, "node-0", "Quarantined")).to_be_focused()
        assert (
            tile(tab, "node-0", "Quarantined").evaluate("e => getComputedStyle(e, '::before').content")[1]
            == "✕"
        )
        eventually(lambda: len(kube.pods("web", "Running")) == 6)
        look(tab, "nodes")
        assert world.cli("quarantine", "node-7", "--note", MARKUP).returncode == 0
        expect(main(tab)).to_contain_text(MARKUP)
        assert tab.title() == "Nodes · Sidestep" and main(tab).locator("img, script").count() == 0

        tab.keyboard.press("Enter")
        expect(tab.get_by_role("heading", level=1)).to_have_text("node-0")
        for text in ("UnexpectedAdmissionError", "ReplicaSet/web-", "built-in", "so far"):
            expect(main(tab)).to_contain_text(text)
        look(tab, "node")

        follow(tab, "Report")
        tab.get_by_label("Last").select_option("1h")
        tab.wait_for_url(re.compile("since=1h"))
        pods = kube.pods("web")
        lost = sum(pod["status"]["phase"] == "Failed" for pod in pods)
        steered = sum("NotIn" in json.dumps(pod["spec"]["affinity"]) for pod in pods)
        for name, count in (("Pods lost", lost), ("Pods steered", steered)):
            expect(tab.locator(".card", has_text=name).locator("strong")).to_have_text(str(count))
            expect(tab.get_by_role("img", name=name).locator("rect").first).to_be_visible()
        expect(tab.get_by_role("row", name="node-0").locator(".number").last).to_have_text(str(steered))
        look(tab, "report")

        follow(tab, "Workloads")
        look(tab, "workloads")
        tab.keyboard.press("/")
        tab.keyboard.type("WEB\n")
        expect(main(tab)).not_to_contain_text("trainer")
        tab.get_by_role("link", name="Deployment/web").click()
        explained = command(world, "explain", "deployment/web", "-n", world.namespace)
        expect(main(tab)).to_contain_text(explained["Workload Deployment/web"][0])
        expect(main(tab)).to_contain_text(explained["Its next pod"][0])
        look(tab, "workload")

        follow(tab, "Capacity")
        summary = command(world, "capacity")
        assert summary["usable"]["nvidia.com/gpu"] == "60"
        gpus = tab.locator(".resources section", has_text="nvidia.com/gpu")
        expect(gpus).to_contain_text(re.compile(r"60 usable of 72.*Unusable12", re.S))
        look(tab, "capacity")

        follow(tab, "Quotas")
        (item,) = command(world, "quota", "-n", world.namespace)["items"]
        figures = [item[column]["pods"] for column in ("hard", "used", "reserved", "free")]
        expect(tab.get_by_role("row", name="pods").locator(".number")).to_have_text(figures)
        look(tab, "quotas")

        follow(tab, "Claims")
        expect(tab.get_by_role("row", name="trainer")).to_contain_text(re.compile("reserved.*node-1", re.S))
        look(tab, "claims")
        tab.get_by_label("With findings").check()
        expect(main(tab)).to_contain_text("No claim matches")

        world.lab.mend_node("node-0")
        world.lab.reboot_node("node-0")
        follow(tab, "Nodes")
        # If the probes were slow, the Deployment has a Detour of its own, which outlasts the quarantine.
        expect(tab.get_by_role("link", name=re.compile("^node-0: (Healthy|Avoided)"))).to_be_visible()
        kube.delete("Detour")
        expect(tile(tab, "node-0", "Healthy")).to_be_visible()
        tab.get_by_role("link", name=re.compile(r"^1 Quarantined")).click()
        expect(tab.locator(".nodes a")).to_have_text(["node-7"])


def test_an_empty_cluster_then_missing_crds_a_lost_api_server_and_no_token(world, kube, tab):
    link = world.balancer(world.lab.plane.port)
    token = yaml.safe_load(world.lab.kubeconfig.read_text())["users"][0]["user"]["token"]
    crds = [crd for crd in kube.list(CRD) if crd["spec"]["group"] == "sidestep.dev"]
    with running_ui(world.lab.plane.write_kubeconfig("linked", token, link.port)) as site:
        for path in LISTS:
            assert tab.goto(site.url(path)).status == 200
            expect(main(tab)).to_contain_text(re.compile("There are no|None in the last"))
            expect(main(tab)).to_contain_text("No operator is leading")
        tab.goto(site.printed)
        look(tab, "empty")

        try:
            for crd in crds:
                kube.delete(CRD, crd["metadata"]["name"])
            world.nodes(1)
            expect(main(tab)).to_contain_text("Missing CRDs: detours.sidestep.dev, nodehealths.sidestep.dev")
            expect(tile(tab, "n0", "Healthy")).to_be_visible()
            for path in LISTS:
                assert tab.goto(site.url(path)).status == 200
        finally:
            eventually(lambda: not any(kube.get(CRD, crd["metadata"]["name"]) for crd in crds))
            for crd in crds:
                kube.create({"kind": CRD, "metadata": {"name": crd["metadata"]["name"]}, "spec": crd["spec"]})
            for crd in crds:
                path = f"/apis/sidestep.dev/v1alpha1/{crd['spec']['names']['plural']}"
                eventually(lambda path=path: world.lab.api.answers(path))

        tab.goto(site.printed)
        link.backends.clear()
        link.cut()
        expect(tab.get_by_role("alert")).to_contain_text("cannot reach the cluster")
        expect(tile(tab, "n0", "Healthy")).to_be_visible()
        look(tab, "stale")
        kube.delete("Node", "n0")
        link.backends.append(world.lab.plane.port)
        expect(main(tab)).to_contain_text("There are no nodes")
        expect(main(tab)).not_to_contain_text(re.compile("cannot reach|Missing CRDs"))

        assert tab.goto(f"{site.origin}/").status == 403
        expect(tab.locator("body")).to_contain_text("with its token")
        tab.goto(site.printed)
    expect(tab.get_by_text("no longer answers")).to_be_visible()


def test_a_user_with_rights_in_one_namespace_sees_that_namespace(world, kube, tab):
    world.nodes(1)
    other = world.add_namespace()
    kube.create(build.deployment("mine", 1))
    kube.create({**build.pod("theirs"), "metadata": {"name": "theirs", "namespace": other}})
    kube.create({"kind": "ResourceQuota", "metadata": {"name": "team"}, "spec": {"hard": {"pods": "5"}}})
    account = {"kind": "ServiceAccount", "name": "default", "namespace": world.namespace}
    role = {"kind": "ClusterRole", "name": "view"}
    kube.create({"kind": "RoleBinding", "metadata": {"name": "view"}, "roleRef": role, "subjects": [account]})
    kubeconfig = world.lab.plane.write_kubeconfig("tenant", token_of(kube, "default"))
    with running_ui(kubeconfig, "-n", world.namespace) as site:
        shown = (
            "n0",
            "The report needs",
            "Deployment/mine",
            "pods that you may see",
            "/team",
            "no ResourceClaims",
        )
        for path, text in zip(LISTS, shown, strict=True):
            assert tab.goto(site.url(path)).status == 200
            expect(main(tab)).to_contain_text(text)
            expect(main(tab)).to_contain_text(re.compile("You may not list|You see only"))
            expect(main(tab)).not_to_contain_text(re.compile("theirs|cannot reach|forbidden"))
        tab.goto(site.url("/workloads"))
        tab.get_by_role("link", name="Deployment/mine").click()
        expect(main(tab)).to_contain_text("Not opted in")
        tab.goto(site.printed)
        look(tab, "tenant")
        tile(tab, "n0", "Unknown").click()
        expect(main(tab)).to_contain_text("Pods (1)")
