"""One test's view of a lab: its own namespace, its nodes, and operators under the shipped RBAC."""

import contextlib
import os
import re
import secrets
import signal
import subprocess
import sys
from pathlib import Path

import yaml
from prometheus_client.parser import text_string_to_metric_families

from sidestep.lab.cluster import start_lab, webhook_flag
from sidestep.lab.nodes import ZONE_FAULTS
from sidestep.lab.processes import free_port
from tests.support import build
from tests.support.balancer import Balancer
from tests.support.kube import Kube, eventually

ROOT = Path(__file__).parents[2]
HOME = "sidestep-system"
WEBHOOK_KINDS = ("MutatingWebhookConfiguration", "ValidatingWebhookConfiguration")
WORKLOAD_KINDS = ("CronJob", "Job", "Deployment", "StatefulSet", "ReplicaSet")
LEFTOVER_KINDS = (
    "ResourceClaim",
    "Detour",
    "ResourceClaimReport",
    "QuotaLedger",
    "RetryLedger",
    "ResourceQuota",
    "Event",
)
CLUSTER_KINDS = (
    "Node",
    "NodeHealth",
    "IncidentHistory",
    "SidestepPolicy",
    "ClusterCapacity",
    "ResourceSlice",
    "DeviceClass",
    "StorageClass",
)


@contextlib.contextmanager
def installed_lab(**options):
    """A lab with the shipped RBAC. `lab.operator_kubeconfig` signs in as the shipped ServiceAccount."""
    with start_lab(**options) as lab:
        kube = Kube(lab.kubeconfig, HOME)
        for body in yaml.safe_load_all((ROOT / "manifests/base/rbac.yaml").read_text()):
            if body:
                kube.create(body)
        lab.operator_kubeconfig = lab.plane.write_kubeconfig(
            "operator.kubeconfig", token_of(kube, "sidestep")
        )
        yield lab


def token_of(kube, account, namespace=None):
    path = kube.path("ServiceAccount", account, namespace, "token")
    return kube.call("POST", path, {"spec": {"expirationSeconds": 86400}})["status"]["token"]


def sidestep(*arguments, kubeconfig="/nonexistent", stdin=None, env=None, entry=("-m", "sidestep")):
    """Runs the command line, never with the user's own kubeconfig."""
    return subprocess.run(
        [sys.executable, *entry, *map(str, arguments)],
        env={**os.environ, "KUBECONFIG": str(kubeconfig), **(env or {})},
        input=stdin,
        capture_output=True,
        text=True,
        timeout=180,
    )


def with_fault(code):
    """An operator's `entry` that runs this code first."""
    return ("-c", f"{code}\nfrom sidestep.app.main import main\nmain()")


def shows_failure(logs):
    """Whether an operator has logged a crash, or a review that it could not answer."""
    return "Traceback" in logs or "and admits unchanged" in logs


def metric(operator, name, **labels):
    """The sum of the samples that have these labels."""
    families = text_string_to_metric_families(operator.fetch("/metrics")[1])
    return sum(
        s.value for f in families for s in f.samples if s.name == name and labels.items() <= s.labels.items()
    )


class World:
    def __init__(self, lab):
        self.lab = lab
        self.kube = Kube(lab.kubeconfig)
        self.operators = []
        self._namespaces = []
        self._balancers = []
        self._shipped_rules = {}
        self.withdrawn = set()
        self.node_health = True
        self.namespace = self.kube.namespace = self.add_namespace()

    def add_namespace(self, annotations=None, labels=None):
        name = f"test-{secrets.token_hex(4)}"
        self.kube.create(
            {"kind": "Namespace", "metadata": {"name": name, "annotations": annotations, "labels": labels}}
        )
        eventually(lambda: self.kube.get("ServiceAccount", "default", name))
        self._namespaces.append(name)
        return name

    def nodes(self, count, **broken):
        """Adds n0, n1 and so on; `n0="reject"` breaks one."""
        for number in range(count):
            self.lab.add_node(f"n{number}")
        for name, fault in broken.items():
            self.lab.break_node(name, fault)

    def set_policy(self, **spec):
        """Merges these settings into the policy `default`, which it creates if need be."""
        if self.kube.get("SidestepPolicy", "default"):
            self.kube.patch("SidestepPolicy", "default", {"spec": spec})
        else:
            self.kube.create(build.policy(**spec))

    def withdraw_right(self, resource, kind="ClusterRole", name="sidestep"):
        """Takes a resource out of the shipped role until the test ends, as in the middle of an upgrade."""
        rules = self.kube.get(kind, name, HOME)["rules"]
        self._shipped_rules.setdefault((kind, name), rules)
        fewer = [{**rule, "resources": [r for r in rule["resources"] if r != resource]} for rule in rules]
        self.kube.patch(kind, name, {"rules": [rule for rule in fewer if rule["resources"]]}, HOME)
        self.withdrawn.add(resource)

    def restore_rights(self):
        for (kind, name), rules in self._shipped_rules.items():
            self.kube.patch(kind, name, {"rules": rules}, HOME)

    def balancer(self, *ports):
        self._balancers.append(Balancer(*ports))
        return self._balancers[-1]

    def spawn(self, *flags, kubeconfig=None, **options):
        """Starts an operator and does not wait for it."""
        if not self.node_health:
            self.set_policy(nodeHealth={"mode": "Disabled"})
        kubeconfig = kubeconfig or self.lab.operator_kubeconfig
        self.operators.append(self.lab.start_operator(*flags, kubeconfig=kubeconfig, wait=False, **options))
        return self.operators[-1]

    def operator(self, *flags, webhook=True, **options):
        """Starts an operator, and returns once it leads and the API server calls it."""
        if webhook:
            self.allow_webhooks()
        operator = self.spawn(*([webhook_flag()] if webhook else []), *flags, **options)
        self._await([operator], webhook)
        return operator

    def replicas(self, *flags, count=2, **options):
        """Starts replicas together behind one webhook URL. Returns them with the leader first."""
        self.allow_webhooks()
        ports = [free_port() for _ in range(count)]
        self.service = self.balancer(*ports)
        url = f"--webhook-url=https://127.0.0.1:{self.service.port}"
        operators = [self.spawn(url, f"--webhook-port={port}", *flags, **options) for port in ports]
        self._await(operators, webhook=True)
        return sorted(operators, key=lambda operator: -metric(operator, "sidestep_leader"))

    def allow_webhooks(self):
        """The shipped role may patch the webhook configurations but not create them."""
        for kind in WEBHOOK_KINDS:
            if not self.kube.get(kind, "sidestep"):
                self.kube.create({"kind": kind, "metadata": {"name": "sidestep"}})

    def _await(self, operators, webhook):
        def ready():
            for operator in operators:
                assert operator.process.poll() is None, operator.log.read_text()
            return all(operator.fetch("/readyz")[0] == 200 for operator in operators)

        def called():
            self.kube.create(build.pod("probe"), dryRun="All")
            return any(metric(o, "sidestep_webhook_requests_total", webhook="steer") for o in operators)

        eventually(ready)
        eventually(lambda: any(metric(operator, "sidestep_leader") for operator in operators))
        if webhook:
            eventually(called)

    def cli(self, *arguments, **options):
        return sidestep(*arguments, **{"kubeconfig": self.lab.kubeconfig, **options})

    def close(self):
        for operator in self.operators:
            operator.process.send_signal(signal.SIGKILL)
            operator.process.wait()
        for balancer in self._balancers:
            balancer.close()
        kube = self.kube
        for kind in WEBHOOK_KINDS:
            kube.delete(kind, "sidestep")
        self.restore_rights()
        kube.delete("Pod", namespace=HOME, gracePeriodSeconds=0)
        for kind in ("Lease", "Secret"):
            kube.delete(kind, namespace=HOME)
        for namespace in self._namespaces:
            for kind in WORKLOAD_KINDS:
                kube.delete(kind, namespace=namespace)
            eventually(lambda namespace=namespace: self._emptied("Pod", namespace))
            for kind in filter(kube.serves, LEFTOVER_KINDS):
                eventually(lambda namespace=namespace, kind=kind: self._emptied(kind, namespace))
        for kind in filter(kube.serves, CLUSTER_KINDS):
            kube.delete(kind)
        self.lab.api.request("PATCH", ZONE_FAULTS, {"data": None})

    def _emptied(self, kind, namespace):
        self.kube.delete(kind, namespace=namespace, gracePeriodSeconds=0)
        held = [] if kind == "Event" else self.kube.list(kind, namespace)
        for item in held:
            with contextlib.suppress(Exception):
                self.kube.patch(kind, item["metadata"]["name"], {"metadata": {"finalizers": None}}, namespace)
        return not held


@contextlib.contextmanager
def world_in(lab):
    """A crash in the operator, or a right that it lacks, fails the test even if its assertions held."""
    world = World(lab)
    world.expects_errors, api_server = False, lab.processes._children["kube-apiserver"]
    try:
        yield world
    finally:
        world.close()
        logs = "\n".join(operator.log.read_text() for operator in world.operators)
        print(logs[-8000:])
    forbidden = set(re.findall(r'is forbidden: User \S+ cannot \w+ resource \\?"([\w/]+)', logs))
    if api_server.poll() is not None:  # It was restarted, and forbade all until it had read RBAC.
        forbidden.clear()
    assert world.expects_errors or not (shows_failure(logs) or forbidden - world.withdrawn)
