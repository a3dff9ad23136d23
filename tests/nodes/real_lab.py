"""The lab with real kubelets, containerd, kube-proxy and CoreDNS. It runs only inside `run_isolated`."""

import contextlib
import secrets
from collections.abc import Iterator, Sequence
from pathlib import Path

from scripts.debian import run
from sidestep.kube.resources import NODES
from sidestep.lab.control_plane import ControlPlane
from sidestep.lab.processes import Processes
from tests.nodes.image_archives import write_image
from tests.nodes.isolation import require_isolation
from tests.nodes.node_files import BUSYBOX, CONTROL_PLANE_IP, write_node_files
from tests.nodes.programs import Programs, fetch_programs
from tests.nodes.real_node import RealNode

NAMES = ("n1", "n2", "n3", "n4")
_API_FLAGS = (
    "--bind-address=0.0.0.0",
    f"--advertise-address={CONTROL_PLANE_IP}",
    "--endpoint-reconciler-type=lease",
    "--kubelet-preferred-address-types=InternalIP",
    "--authorization-mode=Node",
    "--enable-admission-plugins=NodeRestriction",
)


class RealLab:
    def __init__(self, processes: Processes, programs: Programs) -> None:
        self.plane = ControlPlane(processes, port=6443, api_flags=_API_FLAGS)
        self.kubeconfig = self.plane.kubeconfig
        self.nodes = {name: RealNode(name, i, processes, programs) for i, name in enumerate(NAMES, 1)}
        self._programs = programs
        self._folder = processes.folder

    def start(self, images: Sequence[Path]) -> None:
        """Start the control plane and the nodes, with these image archives, and wait until all are Ready."""
        token = secrets.token_hex(16)
        with (self._folder / "tokens.csv").open("a") as users:
            print(f"kube-proxy-{token},system:kube-proxy,kube-proxy", file=users)
            for name in NAMES:
                print(f"{name}-{token},system:node:{name},{name},system:nodes", file=users)
        self.plane.start()
        images = [*images, *self._own_images()]
        for node in self.nodes.values():
            write_node_files(node.folder, node.number, self._programs, self.plane.certificate, token)
            node.start(images)
        self.plane.processes.wait_for(lambda: self.ready() == set(NAMES), "the nodes", timeout=480)
        for name in NAMES:
            # The controller that would remove the not-ready taint is off.
            self.plane.api.request("PATCH", NODES.path(name=name), {"spec": {"taints": []}})
        self.kubectl("apply", "-f", Path(__file__).with_name("addons.yaml"))

    def kubectl(self, *arguments: str | Path) -> str:
        cache = f"--cache-dir={self._folder / 'cache'}"
        return run([self.plane.binaries / "kubectl", f"--kubeconfig={self.kubeconfig}", cache, *arguments])

    def helm(self, *arguments: str | Path) -> str:
        return run([self._programs.helm, f"--kubeconfig={self.kubeconfig}", *arguments])

    def ready(self) -> set[str]:
        """Return the names of the nodes that are Ready."""
        return {
            node["metadata"]["name"]
            for node in self.plane.api.request("GET", NODES.path())["items"]
            if any((c["type"], c["status"]) == ("Ready", "True") for c in node["status"]["conditions"])
        }

    def container_logs(self, namespace: str, pod: str = "*") -> str:
        """Return the output of the pods whose names match the glob `pod`, and which still exist."""
        text = ""
        for file in sorted(self._folder.glob(f"*/pods/{namespace}_{pod}_*/*/*.log")):
            with contextlib.suppress(FileNotFoundError):
                text += file.read_text(errors="replace")
        return text

    def _own_images(self) -> list[Path]:
        busybox = dict.fromkeys(("/bin/busybox", "/bin/sh", "/bin/sleep"), self._programs.busybox)
        coredns = {"/coredns": self._programs.coredns}
        return [
            write_image(self._folder / "busybox.tar", BUSYBOX, busybox, {"Cmd": ["/bin/sleep", "999999"]}),
            write_image(self._folder / "coredns.tar", "localhost/coredns:1", coredns, {"Cmd": ["/coredns"]}),
        ]


@contextlib.contextmanager
def start_real_lab(images: Sequence[Path]) -> Iterator[RealLab]:
    """Run four real nodes, with the pods of `addons.yaml` starting and Sidestep not installed."""
    require_isolation()
    programs = fetch_programs()
    run([programs.busybox, "ip", "link", "set", "lo", "up"])
    Path("/proc/sys/net/ipv4/ip_forward").write_text("1")
    # A packet to a cluster IP that no rule has rewritten is lost, as it is on a real network.
    run([programs.busybox, "ip", "route", "add", "blackhole", "10.96.0.0/16"])
    with contextlib.closing(Processes()) as processes:
        lab = RealLab(processes, programs)
        lab.start(images)
        yield lab
