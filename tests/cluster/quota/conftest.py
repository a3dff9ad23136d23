import pytest

from tests.support.kube import eventually
from tests.support.quota import start_operator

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


@pytest.fixture
def operator(world):
    return start_operator(world)


@pytest.fixture
def spark_operator(kube, operator):
    """Sidestep, and Spark's CRDs, which arrive after it has started. Nothing runs the applications."""
    crds = [_stand_in("SparkApplication"), _stand_in("ScheduledSparkApplication")]
    for crd in crds:
        kube.create(crd)
    eventually(lambda: all(kube.serves(crd["spec"]["names"]["kind"]) for crd in crds))
    yield operator
    for name in [crd["metadata"]["name"] for crd in crds]:
        kube.delete("CustomResourceDefinition", name)
        eventually(lambda name=name: not kube.get("CustomResourceDefinition", name))
