"""The wheel holds the files that are not Python, and no code that only tests use."""

import re
import zipfile

import pytest

from tests.support.world import ROOT


@pytest.fixture(scope="module")
def wheel(release):
    [path] = release.glob("*.whl")
    with zipfile.ZipFile(path) as archive:
        yield archive


def test_the_wheel_has_the_pages_templates_and_static_files(wheel):
    source = ROOT / "operator"
    files = [
        path for folder in ("templates", "static") for path in (source / "sidestep/ui" / folder).iterdir()
    ]
    assert files and {path.relative_to(source).as_posix() for path in files} <= set(wheel.namelist())


def test_the_wheel_has_no_code_for_real_kubelets(wheel):
    telltale = re.compile(rb"\b(containerd\.sock|unshare|apt-get|dpkg)\b")
    assert telltale.search((ROOT / "tests/nodes/node_files.py").read_bytes())
    modules = [name for name in wheel.namelist() if name.endswith(".py")]
    assert "sidestep/lab/kubelets.py" in modules
    assert [name for name in modules if not name.startswith("sidestep/")] == []
    assert [name for name in modules if telltale.search(wheel.read(name))] == []
