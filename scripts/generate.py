"""Writes every derived file: `python -m scripts.generate [--check]`."""

import argparse
import difflib
import shutil
import sys
import tempfile
from pathlib import Path

from scripts import ROOT, dashboard, manifests, reference

# Nothing but generated files lives in these, so any other file there is left over.
OWNED = ("manifests/base", "manifests/components")


def derived() -> dict[str, str]:
    """Each file's text, by its path in the repository."""
    inputs = {
        "Chart.yaml": manifests.chart_metadata(),
        "files/crds.yaml": manifests.crds(),
        "files/dashboard.json": dashboard.render(),
    }
    with tempfile.TemporaryDirectory() as folder:
        chart = Path(shutil.copytree(manifests.CHART, Path(folder, "chart")))
        for name, text in inputs.items():
            (chart / name).write_text(text)
        files = manifests.kustomize_files(chart)
    return {f"manifests/chart/{name}": text for name, text in inputs.items()} | files | reference.pages()


def differences(files: dict[str, str], root: Path = ROOT) -> dict[str, str]:
    """A diff for each file that is stale, missing or left over."""
    owned = [p for folder in OWNED for p in (root / folder).rglob("*") if p.is_file()]
    marked = [p for p in root.glob("docs/reference/*.md") if reference.MARK in p.read_text()]
    present = {str(p.relative_to(root)) for p in owned + marked}
    found = {}
    for name in sorted(present | files.keys()):
        old = (root / name).read_text() if (root / name).exists() else ""
        lines = difflib.unified_diff(
            old.splitlines(), files.get(name, "").splitlines(), name, name, lineterm=""
        )
        if old != files.get(name):
            found[name] = "\n".join(list(lines)[:30])
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing, and fail if a file would change")
    check = parser.parse_args().check
    files = derived()
    stale = differences(files)
    if check and stale:
        print("\n".join(stale.values()))
        sys.exit(f"out of date: {', '.join(stale)}; run `make generate`")
    for name in stale:
        path = ROOT / name
        if name in files:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(files[name])
        else:
            path.unlink()
        print(name)


if __name__ == "__main__":
    main()
