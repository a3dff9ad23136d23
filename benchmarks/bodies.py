"""Pods and nodes of the size and shape that real clusters have."""

PODS_PER_WORKLOAD = 10


def node(number):
    labels = {
        "kubernetes.io/hostname": f"n{number}",
        "kubernetes.io/os": "linux",
        "topology.kubernetes.io/zone": f"zone-{number % 3}",
        "node.kubernetes.io/instance-type": f"type-{number % 40}",
        **{f"example.com/trait-{trait}": f"value-{number % 7}" for trait in range(12)},
    }
    sizes = {
        "cpu": "64",
        "memory": "263846412Ki",
        "ephemeral-storage": "1e12",
        "pods": "110",
        "nvidia.com/gpu": "8",
    }
    status = {"allocatable": sizes, "capacity": sizes, "conditions": [{"type": "Ready", "status": "True"}]}
    return {"metadata": {"name": f"n{number}", "labels": labels}, "status": status}


def pod(number, namespace, variables=14):
    """About 5 kB once the API server and a kubelet have added their parts."""
    workload = number // PODS_PER_WORKLOAD
    container = {
        "name": "app",
        "image": f"example.com/team/app-{workload}:1",
        "env": [{"name": f"SETTING_{n}", "value": f"value-{workload}-{n}"} for n in range(variables)],
        "resources": {"requests": {"cpu": f"{10 + workload % 90}m", "memory": f"{64 + workload % 199}Mi"}},
    }
    labels = {
        "app": f"app-{workload}",
        "team": f"team-{workload % 50}",
        "pod-template-hash": f"{workload:010x}",
    }
    meta = {
        "name": f"app-{workload}-{workload:010x}-{number % 100_000:05}",
        "namespace": namespace,
        "labels": labels,
    }
    return {"metadata": meta, "spec": {"containers": [container]}}
