"""The wheel holds the files that are not Python."""

import subprocess
import sys
import zipfile

from tests.support.world import ROOT


def test_the_wheel_has_the_pages_templates_and_static_files(tmp_path):
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT], check=True)
    [wheel] = tmp_path.glob("*.whl")
    source = ROOT / "operator"
    files = [
        path for folder in ("templates", "static") for path in (source / "sidestep/ui" / folder).iterdir()
    ]
    assert files and {path.relative_to(source).as_posix() for path in files} <= set(
        zipfile.ZipFile(wheel).namelist()
    )
