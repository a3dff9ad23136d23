import re
import shutil
import subprocess

import pytest
import yaml

from scripts import ROOT, generate, manifests
from sidestep.kube import webhooks
from sidestep.lab.binaries import control_plane_binaries
from sidestep.lab.cluster import PROBE_PRIORITY_CLASS
from sidestep.nodehealth.core.probe_pods import PRIORITY_CLASS


def from_helm(*values, **options):
    return {manifests.identity(body): body for _, body in manifests.render(*values, **options)}


def from_kustomize(folder, **overlay):
    shutil.copytree(ROOT / "manifests", folder / "manifests")
    (folder / "kustomization.yaml").write_text(yaml.safe_dump({"resources": ["manifests"], **overlay}))
    text = subprocess.check_output([control_plane_binaries() / "kubectl", "kustomize", folder])
    return {manifests.identity(body): body for body in yaml.safe_load_all(text)}


@pytest.mark.parametrize(
    "components",
    [
        [],
        *([name] for name in manifests.COMPONENTS),
        ["cert-manager", "monitoring", "node-marks"],
        ["no-node-label", "node-marks"],
        ["node-marks", "no-node-label"],
    ],
)
def test_kustomize_and_helm_install_the_same(tmp_path, components):
    built = from_kustomize(tmp_path, components=[f"manifests/components/{name}" for name in components])
    assert built == from_helm(*(value for name in components for value in manifests.COMPONENTS[name]))


def test_the_documented_overlay_points_at_another_image(tmp_path):
    image = {"name": "localhost/sidestep", "newName": "registry.example.com/sidestep", "newTag": "v7"}
    expected = from_helm("image.repository=registry.example.com/sidestep", "image.tag=v7")
    assert from_kustomize(tmp_path, images=[image]) == expected
    assert "localhost/sidestep" not in str(expected)


def test_check_pods_get_the_operators_image_and_pull_secrets():
    secrets = ["image.pullSecrets[0].name=one", "image.pullSecrets[1].name=two"]
    pod = from_helm("image.tag=v7", "podAnnotations.team=ml", *secrets)["Deployment", "sidestep"]
    pod = pod["spec"]["template"]
    (container,) = pod["spec"]["containers"]
    assert pod["metadata"]["annotations"] == {"team": "ml", "sidestep.dev/check-image": container["image"]}
    assert {"--check-pull-secret=one", "--check-pull-secret=two"} < set(container["args"])


def test_the_charts_webhooks_are_the_operators():
    chart = from_helm(namespace="elsewhere")
    for resource, by_path in webhooks.definitions("elsewhere").items():
        service = {"name": "sidestep", "namespace": "elsewhere"}
        assert chart[resource.kind, webhooks.NAME]["webhooks"] == [
            {**hook, "clientConfig": {"service": {**service, "path": path}}} for path, hook in by_path.items()
        ]
    assert "sidestep-system" not in yaml.safe_dump(list(chart.values()))


def test_no_role_has_a_wildcard_and_each_right_is_documented():
    rules = [
        rule
        for body in from_helm("rbac.labelNodes=true", "rbac.markNodes=true").values()
        for rule in body.get("rules", ())
    ]
    assert "*" not in str(rules)
    page = (ROOT / "docs/reference/rbac.md").read_text()
    assert {name for rule in rules for name in rule["resources"] if f"`{name}`" not in page} == set()


@pytest.mark.parametrize("value", ["replica=3", "mode=sometimes", "webhooks.port=443"])
def test_the_chart_refuses_a_bad_value(value, capfd):
    with pytest.raises(subprocess.CalledProcessError):
        from_helm(value)
    assert re.split("[.=]", value)[0] in capfd.readouterr().err


def test_every_chart_value_is_documented():
    values = yaml.safe_load((manifests.CHART / "values.yaml").read_text())
    page = (ROOT / "docs/reference/install.md").read_text()
    assert [name for name in values if f"`{name}" not in page] == []


def test_the_check_finds_stale_missing_and_leftover_files(tmp_path):
    (tmp_path / "manifests/base").mkdir(parents=True)
    for name in ("same", "stale", "leftover"):
        (tmp_path / "manifests/base" / name).write_text("old\n")
    files = {"manifests/base/same": "old\n", "manifests/base/stale": "new\n", "docs/missing": "new\n"}
    assert set(generate.differences(files, tmp_path)) == {
        "manifests/base/stale",
        "manifests/base/leftover",
        "docs/missing",
    }


def test_a_reference_page_is_left_over_only_if_it_was_generated(tmp_path):
    folder = tmp_path / "docs/reference"
    folder.mkdir(parents=True)
    shutil.copy(ROOT / "docs/reference/metrics.md", folder / "generated.md")
    shutil.copy(ROOT / "docs/reference/steering.md", folder / "by-hand.md")
    assert set(generate.differences({}, tmp_path)) == {"docs/reference/generated.md"}


def test_a_described_quota_kind_gets_its_webhook_rule_and_its_right():
    kind = "webhooks.quotaKinds[0]"
    chart = from_helm(f"{kind}.apiVersion=apps.kruise.io/v1alpha1", f"{kind}.resource=clonesets")
    rule = {"apiGroups": ["apps.kruise.io"], "resources": ["clonesets"]}
    (hook,) = chart["ValidatingWebhookConfiguration", "sidestep"]["webhooks"]
    assert hook["rules"][-1] == rule | {"apiVersions": ["v1alpha1"], "operations": ["CREATE", "UPDATE"]}
    assert rule | {"verbs": ["get", "watch"]} in chart["ClusterRole", "sidestep"]["rules"]
    for resource in webhooks.CONFIGURATIONS:
        assert chart[resource.kind, "sidestep"]["metadata"]["annotations"] == webhooks.ANNOTATIONS


def test_the_lab_and_the_chart_have_the_priority_class_that_probes_name():
    shipped = from_helm()["PriorityClass", PRIORITY_CLASS]
    assert shipped["value"] < -10 and shipped["preemptionPolicy"] == "Never"
    assert {
        "metadata": {"name": PRIORITY_CLASS},
        **{key: shipped[key] for key in ("value", "preemptionPolicy")},
    } == PROBE_PRIORITY_CLASS
