"""Random pods of every shape that changes how requests are counted."""

CPU = ["0.1", "250m", "1", "1500m", "2e-1", "0.001", "0"]
MEMORY = ["129e6", "1.5Gi", "64Mi", "1G", "123456789", "0.1", "500k"]
DEVICES = ["nvidia.com/gpu", "nvidia.com/mig-1g.5gb", "amd.com/gpu", "gpu.intel.com/i915"]
SANDBOX = {
    "kind": "RuntimeClass",
    "metadata": {"name": "sandbox"},
    "handler": "sandbox",
    "overhead": {"podFixed": {"cpu": "0.25", "memory": "120Mi"}},
}


def container(rng, name, **fields):
    requests, limits = {}, {}
    for resource, amounts, ceiling in (
        ("cpu", CPU, "2"),
        ("memory", MEMORY, "2Gi"),
        ("ephemeral-storage", ["1Gi", "5e8"], "3G"),
    ):
        style = rng.choice(["none", "request", "limit", "both"])
        if style in ("request", "both"):
            requests[resource] = rng.choice(amounts)
        if style in ("limit", "both"):
            limits[resource] = ceiling if style == "both" else rng.choice(amounts)
    if rng.random() < 0.3:
        limits[rng.choice(DEVICES)] = rng.choice([1, "2", "8"])
    if rng.random() < 0.2 and {"cpu", "memory"} & {*requests, *limits}:
        limits["hugepages-2Mi"] = rng.choice(["2Mi", "0.5Gi"])
    return {"name": name, "image": "app:1", "resources": {"requests": requests, "limits": limits}, **fields}


def pod(rng, name, **fields):
    spec = {
        "containers": [container(rng, f"app{n}") for n in range(rng.randint(1, 3))],
        "initContainers": [
            container(rng, f"init{n}", **rng.choice([{}, {"restartPolicy": "Always"}]))
            for n in range(rng.choice([0, 0, 1, 2, 4]))
        ],
        "schedulerName": "nobody",
        **fields,
    }
    if rng.random() < 0.3:
        spec["runtimeClassName"] = "sandbox"
    if rng.random() < 0.3:
        spec["resources"] = rng.choice(
            [
                {"requests": {"cpu": "14.5"}},
                {"requests": {"cpu": "15", "memory": "16e9"}, "limits": {"memory": "20Gi"}},
                {"limits": {"cpu": "16", "memory": "15.5Gi"}},
                {"limits": {"memory": "16Gi", "hugepages-2Mi": "4Gi"}},
            ]
        )
    return {"kind": "Pod", "metadata": {"name": name}, "spec": spec}


def resize_status(rng, body):
    """What a kubelet might report at any point of a resize, stale figures on init containers included."""

    def amounts():
        return {"cpu": rng.choice(CPU), "memory": rng.choice(MEMORY)}

    def report(container):
        entry = {"name": container["name"], "image": "app:1", "imageID": "", "ready": True, "restartCount": 0}
        resources = rng.choice(
            [None, {}, container["resources"], {"requests": amounts(), "limits": amounts()}]
        )
        return {**entry, "resources": resources, "allocatedResources": rng.choice([None, amounts()])}

    reason = rng.choice([None, "Deferred", "Infeasible"])
    return {
        "containerStatuses": [report(c) for c in body["spec"]["containers"]],
        "initContainerStatuses": [report(c) for c in body["spec"].get("initContainers", ())],
        "conditions": [{"type": "PodResizePending", "status": "True", "reason": reason}] if reason else [],
    }
