from tests.support import build
from tests.support.kube import eventually


def test_a_broken_node_holds_pods_until_it_is_mended(world, kube):
    world.nodes(1, n0="no-ip")
    world.operator()
    kube.create(build.deployment("web", 2))
    eventually(lambda: len(kube.events("FailedCreatePodSandBox")) == 2)
    assert not kube.pods("web", "Running")
    world.lab.mend_node("n0")
    eventually(lambda: len(kube.pods("web", "Running")) == 2)
