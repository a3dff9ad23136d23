"""The files of a release name its image, and install it."""

import re

import yaml

from scripts import VERSION, manifests
from scripts.debian import run
from sidestep.lab.cluster import start_lab
from tests.support.kube import Kube, eventually
from tests.support.world import HOME

REPOSITORY = "registry.example.com/team/sidestep"


def test_a_release_has_four_files(release):
    names = {f"sidestep-{VERSION}.tgz", f"sidestep-{VERSION}-py3-none-any.whl", "install.yaml", "notes.md"}
    assert {path.name for path in release.iterdir()} == names


def test_the_chart_and_install_yaml_differ_from_the_checkouts_only_in_the_image(release):
    expected = manifests.render(f"image.repository={REPOSITORY}")
    assert manifests.render(chart=release / f"sidestep-{VERSION}.tgz") == expected
    text = (release / "install.yaml").read_text()
    assert [body for body in yaml.safe_load_all(text) if body] == [body for _, body in expected]
    assert "localhost/sidestep" not in text


def test_the_notes_name_the_chart_and_have_no_relative_link(release):
    text = (release / "notes.md").read_text()
    assert f"oci://{REPOSITORY}/charts/sidestep --version {VERSION} " in text
    assert [link for link in re.findall(r"\]\((.*?)\)", text) if not link.startswith(("https:", "#"))] == []


def test_one_apply_installs_it_on_a_new_cluster(release, tmp_path):
    """With no nodes, the replicas stay Pending. tests/nodes runs them."""
    with start_lab(crds=False) as lab:
        kubectl = [
            lab.plane.binaries / "kubectl",
            f"--kubeconfig={lab.kubeconfig}",
            f"--cache-dir={tmp_path}",
        ]
        run([*kubectl, "apply", "--warnings-as-errors", "-f", release / "install.yaml"])
        kube = Kube(lab.kubeconfig)
        eventually(lambda: len(kube.pods(namespace=HOME)) == 2)
        for pod in kube.pods(namespace=HOME):
            image = pod["spec"]["containers"][0]["image"]
            assert image == pod["metadata"]["annotations"]["sidestep.dev/check-image"]
            assert image == f"{REPOSITORY}:{VERSION}"
