"""The programs that real nodes run, from Debian and conda-forge. Fetch them before `run_isolated`."""

import os
from dataclasses import dataclass
from pathlib import Path

from scripts.debian import debian_packages
from scripts.manifests import helm
from sidestep.lab.binaries import conda_binaries, control_plane_binaries

_RUNTIME = ["containerd", "runc", "containernetworking-plugins", "busybox-static"]
_IPTABLES = ["iptables", "libxtables12", "libnftnl11", "libmnl0", "libnetfilter-conntrack3", "libnfnetlink0"]


@dataclass(frozen=True, kw_only=True)
class Programs:
    buildah: Path
    busybox: Path
    cni_plugins: Path
    coredns: Path
    helm: Path
    iptables: Path
    runc: Path
    # Under these variables a node finds containerd, the kubelet and kube-proxy, and iptables its libraries.
    environment: dict[str, str]


def fetch_programs() -> Programs:
    """Return where the programs are, downloading those that the user's cache lacks."""
    runtime = debian_packages("container-runtime", _RUNTIME)
    iptables = debian_packages("iptables", _IPTABLES)
    extensions = next(iptables.glob("usr/lib/*/xtables"))
    path = [runtime / "usr/bin", control_plane_binaries(), os.environ["PATH"], "/usr/sbin", "/sbin"]
    return Programs(
        buildah=conda_binaries("buildah-1.43.0", ["buildah=1.43.0", "netavark=1.17.2"]) / "buildah",
        busybox=next(runtime.glob("**/bin/busybox")),
        cni_plugins=runtime / "usr/lib/cni",
        coredns=conda_binaries("coredns-1.8.4", ["coredns=1.8.4"]) / "coredns",
        helm=helm(),
        iptables=iptables / "usr/sbin/xtables-nft-multi",
        runc=runtime / "usr/sbin/runc",
        environment={
            "PATH": ":".join(map(str, path)),
            "LD_LIBRARY_PATH": str(extensions.parent),
            "XTABLES_LIBDIR": str(extensions),
        },
    )
