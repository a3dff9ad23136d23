"""Stand-ins for the Spark operator's CRDs. Nothing runs the applications."""

import contextlib

from tests.support.kube import eventually

_ANYTHING = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}


def _stand_in(kind):
    plural = f"{kind.lower()}s"
    version = {"name": "v1beta2", "served": True, "storage": True, "subresources": {"status": {}}}
    return {
        "kind": "CustomResourceDefinition",
        "metadata": {
            "name": f"{plural}.sparkoperator.k8s.io",
            "annotations": {"api-approved.kubernetes.io": "unapproved, a stand-in for tests"},
        },
        "spec": {
            "group": "sparkoperator.k8s.io",
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [version | {"schema": {"openAPIV3Schema": _ANYTHING}}],
        },
    }


@contextlib.contextmanager
def spark_crds(kube):
    crds = [_stand_in("SparkApplication"), _stand_in("ScheduledSparkApplication")]
    for crd in crds:
        kube.create(crd)
    eventually(lambda: all(kube.serves(crd["spec"]["names"]["kind"]) for crd in crds))
    yield
    for name in [crd["metadata"]["name"] for crd in crds]:
        kube.delete("CustomResourceDefinition", name)
        eventually(lambda name=name: not kube.get("CustomResourceDefinition", name))
