"""The lab as a whole: control plane, CRDs, simulated nodes and the operator."""

import contextlib
import http.client
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import yaml

from sidestep.kube.resources import CRDS, NAMESPACES, NODES
from sidestep.lab import faults
from sidestep.lab.binaries import DEFAULT_VERSION
from sidestep.lab.control_plane import ControlPlane
from sidestep.lab.processes import Processes, free_port
from sidestep.model.names import DEFAULT_NAMESPACE, HOSTNAME_LABEL
from sidestep.model.record import Json

_ALLOCATABLE = {"cpu": "16", "memory": "64Gi", "ephemeral-storage": "100Gi", "pods": "110"}


@dataclass
class OperatorProcess:
    process: subprocess.Popen[bytes]
    status_port: int
    log: Path

    def fetch(self, path: str) -> tuple[int, str]:
        """Status 0 if it does not answer."""
        with contextlib.closing(
            http.client.HTTPConnection("127.0.0.1", self.status_port, timeout=5)
        ) as connection:
            try:
                connection.request("GET", path)
                response = connection.getresponse()
                return response.status, response.read().decode()
            except (OSError, http.client.HTTPException):
                return 0, ""


class Lab:
    def __init__(self, plane: ControlPlane) -> None:
        self.plane = plane
        self.api = plane.api
        self.processes = plane.processes
        self.kubeconfig = plane.kubeconfig
        self.operators: list[OperatorProcess] = []

    def install_crds(self) -> None:
        package = Path(__file__).parents[1]
        # A wheel carries them inside the package; an editable install finds them in the checkout.
        folder = next(path for path in (package / "crds", package.parents[1] / "crds") if path.is_dir())
        paths = []
        for file in sorted(folder.glob("*.yaml")):
            spec = self.api.create(CRDS, yaml.safe_load(file.read_text()))["spec"]
            paths.append(f"/apis/{spec['group']}/{spec['versions'][0]['name']}/{spec['names']['plural']}")
        self.api.create(NAMESPACES, {"metadata": {"name": DEFAULT_NAMESPACE}})
        self.processes.wait_for(lambda: all(map(self.api.answers, paths)), "the CRDs")

    def add_node(
        self,
        name: str,
        *,
        labels: Mapping[str, str | None] | None = None,
        allocatable: Mapping[str, str] | None = None,
        taints: Sequence[Json] = (),
    ) -> None:
        """A label set to None is left out."""
        wanted = {HOSTNAME_LABEL: name, "kubernetes.io/os": "linux", **(labels or {})}
        resources = {**_ALLOCATABLE, **(allocatable or {})}
        meta = {
            "name": name,
            "labels": {key: value for key, value in wanted.items() if value is not None},
            "annotations": {faults.APPLIED: faults.HEALTHY},
        }
        ready = {"type": "Ready", "status": "True", "reason": "KubeletReady"}
        status = {"capacity": resources, "allocatable": resources, "conditions": [ready]}
        self.api.create(NODES, {"metadata": meta, "status": status})
        # Admission has added a not-ready taint, and the controller that would remove it is off.
        self.api.request("PATCH", NODES.path(name=name), {"spec": {"taints": list(taints)}})

    def break_node(self, name: str, fault: str = "reject") -> None:
        """Returns once the node's kubelet has the fault."""
        path = NODES.path(name=name)
        self.api.request("PATCH", path, {"metadata": {"annotations": {faults.FAULT: fault}}})
        self.processes.wait_for(
            lambda: self.api.request("GET", path)["metadata"]["annotations"][faults.APPLIED] == fault,
            f"the kubelet of {name}",
            "kubelets",
        )

    def mend_node(self, name: str) -> None:
        self.break_node(name, faults.HEALTHY)

    def start_operator(
        self,
        *flags: str,
        kubeconfig: Path | None = None,
        wait: bool = True,
        entry: Sequence[str] = ("-m", "sidestep"),
    ) -> OperatorProcess:
        """`entry` is what Python runs."""
        name, port = f"operator-{len(self.operators)}", free_port()
        command = [sys.executable, *entry, "run", f"--kubeconfig={kubeconfig or self.kubeconfig}"]
        environment = {key: value for key, value in os.environ.items() if not key.startswith("SIDESTEP_")}
        process = self.processes.start(name, [*command, f"--status-port={port}", *flags], environment)
        operator = OperatorProcess(process, port, self.processes.log(name))
        self.operators.append(operator)
        if wait:
            self.processes.wait_for(lambda: operator.fetch("/readyz")[0] == 200, "the operator", name)
        return operator


def webhook_flag() -> str:
    return f"--webhook-url=https://127.0.0.1:{free_port()}"


@contextlib.contextmanager
def start_lab(
    *,
    version: str = DEFAULT_VERSION,
    api_flags: Sequence[str] = (),
    controllers_off: Sequence[str] = (),
    crds: bool = True,
) -> Iterator[Lab]:
    with contextlib.closing(Processes()) as processes:
        plane = ControlPlane(processes, version=version, api_flags=api_flags, controllers_off=controllers_off)
        plane.start()
        processes.start("kubelets", [sys.executable, "-m", "sidestep.lab.kubelets", plane.kubeconfig])
        lab = Lab(plane)
        if crds:
            lab.install_crds()
        yield lab
