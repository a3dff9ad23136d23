"""GPUs, claims and the pods that use them. The real scheduler does all the allocating."""

import contextlib

import pytest

from sidestep.lab.gpus import Gpus
from tests.support import build
from tests.support.kube import eventually
from tests.support.world import installed_lab

MODE = "sidestep.dev/resource-claims"
ENFORCE = {MODE: "enforce"}
QUEUE = {"apiGroup": "example.com", "resource": "queues", "name": "batch", "uid": "queue-1"}


def lab_without_claim_controller(**options):
    """Here nothing but Sidestep removes a reservation of a bound pod, or adds one."""
    return installed_lab(controllers_off=["resourceclaim-controller"], **options)


@pytest.fixture
def dra(world):
    return Dra(world)


def using(claim):
    """For the pod's spec."""
    return {"resourceClaims": [{"name": "gpu", "resourceClaimName": claim}]}


def from_template(template):
    return {"resourceClaims": [{"name": "gpu", "resourceClaimTemplateName": template}]}


def consumer(pod):
    return {"resource": "pods", "name": pod["metadata"]["name"], "uid": pod["metadata"]["uid"]}


def ghost(name):
    return {"resource": "pods", "name": name, "uid": f"uid-of-{name}"}


class Dra:
    def __init__(self, world):
        self.world = world
        self.kube = world.kube
        self.gpus = Gpus(world.lab.api)

    def grant(self, account, verbs, *resources):
        """Gives a ServiceAccount these rights in the test's namespace."""
        meta = {"name": account["name"]}
        rule = {"apiGroups": ["", "resource.k8s.io"], "resources": resources, "verbs": verbs}
        self.kube.create({"kind": "Role", "metadata": meta, "rules": [rule]})
        role = {"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", **meta}
        subjects = [{"kind": "ServiceAccount", **account}]
        self.kube.create({"kind": "RoleBinding", "metadata": meta, "roleRef": role, "subjects": subjects})

    def nodes(self, count, gpus=1, **broken):
        self.world.nodes(count, **broken)
        for number in range(count):
            self.gpus.add(f"n{number}", gpus)

    def policy(self, after="500ms", release_idle=False, **spec):
        self.kube.create(build.policy(resourceClaims={"after": after, "releaseIdle": release_idle}, **spec))

    def operator(self, *flags, **options):
        return self.world.operator(*flags, webhook=False, **options)

    def opt_in(self, mode="enforce"):
        self.kube.annotate("Namespace", self.world.namespace, {MODE: mode})

    def claim(self, name, annotations=None, **meta):
        meta = {"name": name, "annotations": annotations, **meta}
        return self.kube.create({"kind": "ResourceClaim", "metadata": meta, "spec": self.gpus.claim_spec()})

    def template(self, name):
        spec = {"spec": self.gpus.claim_spec()}
        self.kube.create({"kind": "ResourceClaimTemplate", "metadata": {"name": name}, "spec": spec})

    def run(self, name, claim=None, annotations=None, on=None, **spec):
        """Returns the pod once it runs. Without `claim`, it gets a new one of its own name."""
        if claim is None:
            self.claim(name)
        selector = {"nodeSelector": {"kubernetes.io/hostname": on}} if on else {}
        self.kube.create(build.pod(name, annotations, **using(claim or name), **selector, **spec))
        return self.running(name)

    def running(self, name):
        return eventually(lambda: (pod := self.kube.get("Pod", name))["status"]["phase"] == "Running" and pod)

    def vanish(self, pod):
        self.kube.delete("Pod", pod, gracePeriodSeconds=0)
        eventually(lambda: not self.kube.get("Pod", pod))

    def idle(self, name, on=None):
        """Leaves a new claim allocated and unreserved, which the controller manager never cleans up."""
        self.run(name, on=on)
        # The foreign consumer keeps the controller off the claim while the pod goes.
        self.reserve(name, QUEUE)
        self.vanish(name)
        self.reserve(name)

    def reserve(self, claim, *consumers):
        """Replaces all of its reservations."""
        self.kube.patch("ResourceClaim", claim, {"status": {"reservedFor": consumers}}, sub="status")

    def status(self, claim):
        return self.kube.get("ResourceClaim", claim).get("status") or {}

    def holders(self, claim):
        return [entry["name"] for entry in self.status(claim).get("reservedFor", ())]

    def allocated(self, claim):
        return "allocation" in self.status(claim)

    def messages(self):
        """The report, by claim and reason."""
        report = self.kube.get("ResourceClaimReport", "claims")
        findings = report["status"]["findings"] if report else ()
        return {(finding["claim"], finding["reason"]): finding["message"] for finding in findings}

    def reported(self, *findings):
        """Waits until the report has just these (claim, reason) pairs, and returns its messages."""
        with contextlib.suppress(AssertionError):
            eventually(lambda: set(self.messages()) == set(findings))
        messages = self.messages()
        assert set(messages) == set(findings), messages
        return messages

    def events(self, reason):
        """The names of the claims that have such an event."""
        return sorted(event["involvedObject"]["name"] for event in self.kube.events(reason))
