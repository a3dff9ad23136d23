"""Writes the start script and the configuration of one real node."""

import json
from pathlib import Path

from sidestep.model.base.record import Json
from tests.nodes.programs import Programs

# A static busybox that sleeps for ever, unless it is given a command. It is also the sandbox (pause) image.
BUSYBOX = "localhost/busybox:1"
# The control plane's address, from the range reserved for network tests. No packet leaves the lab anyway.
CONTROL_PLANE_IP = "198.18.0.1"
# Each node rejects one of these unsafe sysctls, and allows the others. So there are this many nodes at most.
SYSCTLS = ("net.core.somaxconn", *(f"net.ipv4.tcp_{n}_retries" for n in ("syn", "synack", "orphan")))

# Runs in the node's own network, mount and UTS namespaces, with an empty tmpfs over each state folder.
_START = """set -e
name=$1 address=$2 gateway=$3
shift 3
cd $name
busybox hostname $name
until busybox ip link show veth0 >/dev/null 2>&1; do sleep 0.05; done
busybox ip link set lo up
busybox ip link set veth0 up
busybox ip address add $address peer $gateway dev veth0
busybox ip route add default via $gateway
echo 1 > /proc/sys/net/ipv4/ip_forward
for folder in /run /var/log /var/lib /opt /usr/libexec; do mount -t tmpfs tmpfs $folder; done
mkdir /var/lib/kubelet
mount -t tmpfs tmpfs /var/lib/kubelet
mount --make-rshared /
containerd --config containerd.toml > containerd.log 2>&1 &
echo $! > containerd.pid
until ctr version >/dev/null 2>&1; do kill -0 $!; sleep 0.2; done
for image; do ctr --namespace k8s.io images import "$image"; done
kube-proxy --config kube-proxy.json > kube-proxy.log 2>&1 &
while :; do
  kubelet --config kubelet.json --kubeconfig kubelet.kubeconfig --node-ip $address &
  echo $! > kubelet.pid
  wait $! || test -e restart
  rm restart
done
"""
_CONTAINERD = """version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{image}"
disable_cgroup = true
disable_apparmor = true
disable_hugetlb_controller = true
restrict_oom_score_adj = true
containerd.snapshotter = "overlayfs"
cni = {{ bin_dir = "{folder}/bin", conf_dir = "{folder}/cni" }}
"""
_RUNC = """#!/bin/sh
[ -e {folder}/runc.fault ] && . {folder}/runc.fault
exec {runc} "$@"
"""


def write_node_files(folder: Path, number: int, programs: Programs, certificate: Path, token: str) -> None:
    """Fill the folder of the node with this number, which counts from 1. Its users' tokens end in `token`."""
    for name in ("bin", "cni", "addresses"):
        (folder / name).mkdir(parents=True)
    links = {"busybox": programs.busybox}
    links |= {name: programs.cni_plugins / name for name in ("ptp", "host-local", "loopback")}
    links |= {f"iptables{end}": programs.iptables for end in ("", "-save", "-restore")}
    for name, target in links.items():
        (folder / "bin" / name).symlink_to(target)
    (folder / "bin/runc").write_text(_RUNC.format(folder=folder, runc=programs.runc))
    (folder / "bin/runc").chmod(0o755)
    (folder / "ipam").symlink_to("addresses")
    (folder / "start.sh").write_text(_START)
    (folder / "containerd.toml").write_text(_CONTAINERD.format(image=BUSYBOX, folder=folder))
    documents = {
        "cni/10-pods.conflist": _network(number, folder / "ipam"),
        "kubelet.json": _kubelet(number, folder / "pods"),
        "kubelet.kubeconfig": _kubeconfig(certificate, f"{folder.name}-{token}"),
        "kube-proxy.json": _kube_proxy(),
        "kube-proxy.kubeconfig": _kubeconfig(certificate, f"kube-proxy-{token}"),
    }
    for name, document in documents.items():
        (folder / name).write_text(json.dumps(document))


def _network(number: int, reservations: Path) -> Json:
    ipam = {
        "type": "host-local",
        "subnet": f"10.244.{number}.0/24",
        "routes": [{"dst": "0.0.0.0/0"}],
        "dataDir": str(reservations),
    }
    return {"cniVersion": "1.0.0", "name": "pods", "plugins": [{"type": "ptp", "ipam": ipam}]}


def _kubelet(number: int, logs: Path) -> Json:
    return {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "featureGates": {"KubeletInUserNamespace": True},
        "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
        # A user namespace may not manage cgroups or the machine's disk.
        "cgroupsPerQOS": False,
        "enforceNodeAllocatable": [],
        "failSwapOn": False,
        "makeIPTablesUtilChains": False,
        "localStorageCapacityIsolation": False,
        "evictionHard": {"memory.available": "10Mi"},
        "imageGCHighThresholdPercent": 100,
        # The API server fetches pods' logs here. Nothing outside the lab's network namespaces can connect.
        "authentication": {"anonymous": {"enabled": True}},
        "authorization": {"mode": "AlwaysAllow"},
        "healthzPort": 0,
        "podLogsDir": str(logs),
        "resolvConf": "",
        "clusterDNS": ["10.96.0.10"],
        "clusterDomain": "cluster.local",
        "allowedUnsafeSysctls": [name for name in SYSCTLS if name != SYSCTLS[number - 1]],
    }


def _kube_proxy() -> Json:
    return {
        "apiVersion": "kubeproxy.config.k8s.io/v1alpha1",
        "kind": "KubeProxyConfiguration",
        "mode": "iptables",
        "clusterCIDR": "10.244.0.0/16",
        "clientConnection": {"kubeconfig": "kube-proxy.kubeconfig"},
        # A user namespace may set none of these.
        "oomScoreAdj": 0,
        "iptables": {"localhostNodePorts": False},
        "conntrack": {"maxPerCore": 0, "tcpEstablishedTimeout": "0s", "tcpCloseWaitTimeout": "0s"},
    }


def _kubeconfig(certificate: Path, token: str) -> Json:
    cluster = {
        "server": f"https://{CONTROL_PLANE_IP}:6443",
        "certificate-authority": str(certificate),
        "tls-server-name": "localhost",
    }
    return {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "lab", "cluster": cluster}],
        "users": [{"name": "user", "user": {"token": token}}],
        "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "user"}}],
        "current-context": "lab",
    }
