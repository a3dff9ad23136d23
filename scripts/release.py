"""Writes the files of a release: the chart, install.yaml, the wheel and the notes."""

import argparse
import re
import shutil
import sys
import tempfile
from pathlib import Path

from scripts import ROOT, VERSION
from scripts.debian import run
from scripts.manifests import CHART, helm, template
from sidestep.model.base.errors import SidestepError
from sidestep.model.base.names import DEFAULT_NAMESPACE

# The image's name in the checkout's own chart and manifests.
LOCAL_REPOSITORY = "localhost/sidestep"
_REPOSITORY = re.compile(r"[a-z0-9.-]+(:\d+)?(/[a-z0-9]+(([._]|__|-+)[a-z0-9]+)*)+")
_INSTALL = """## Install

```sh
helm install sidestep oci://{repository}/charts/sidestep --version {version} \\
  --namespace {namespace} --create-namespace
```

Or `kubectl apply -f install.yaml`, with the file below. Both run the image `{repository}:{version}`.
The wheel has the command `sidestep`.

## Changes

"""


def changelog_entry(changelog: str, number: str) -> str:
    """Return the text from this version's heading to the next version's."""
    entry = re.search(rf"(?ms)^## {re.escape(number)}(?: [^\n]*)?$(.*?)(?=^## \d|\Z)", changelog)
    if not entry or not entry[1].strip():
        raise SidestepError(f"CHANGELOG.md has no entry under `## {number}`")
    return entry[1].strip() + "\n"


def notes(entry: str, repository: str, source: str) -> str:
    """Return how to install, and then the entry. Its relative links are made to start with `source`."""
    if source:
        entry = re.sub(r"\]\((?![a-z]+:|#)", lambda _: f"]({source.rstrip('/')}/", entry)
    return _INSTALL.format(repository=repository, version=VERSION, namespace=DEFAULT_NAMESPACE) + entry


def package_chart(folder: Path, repository: str = LOCAL_REPOSITORY) -> Path:
    """Write the chart as an archive whose default image is in `repository`, and return its path."""
    with tempfile.TemporaryDirectory() as scratch:
        chart = Path(shutil.copytree(CHART, Path(scratch, "chart")))
        values = chart / "values.yaml"
        values.write_text(values.read_text().replace(LOCAL_REPOSITORY, repository))
        run([helm(), "package", chart, f"--destination={folder}"])
    if not (archive := folder / f"sidestep-{VERSION}.tgz").exists():
        raise SidestepError(f"Chart.yaml does not have the version {VERSION}: run `make generate`")
    return archive


def write_release(folder: Path, *, tag: str, repository: str, source: str = "") -> list[Path]:
    """Write all files of the release into `folder`, or none, and return them."""
    if tag != f"v{VERSION}":
        raise SidestepError(f"the tag must be v{VERSION}, as pyproject.toml has it, not {tag!r}")
    if not _REPOSITORY.fullmatch(repository):
        raise SidestepError(
            f"the repository must be HOST/PATH, in lower case with no tag, not {repository!r}"
        )
    entry = changelog_entry((ROOT / "CHANGELOG.md").read_text(), VERSION)
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        chart = package_chart(scratch, repository)
        (manifests := scratch / "install.yaml").write_text(template(chart=chart))
        (text := scratch / "notes.md").write_text(notes(entry, repository, source))
        run([sys.executable, "-m", "build", f"--outdir={scratch}", ROOT], cwd=scratch)
        folder.mkdir(parents=True, exist_ok=True)
        return [Path(shutil.copy(file, folder)) for file in (chart, manifests, *scratch.glob("*.whl"), text)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tag", required=True, help="the git tag, which must be `v` and the version")
    parser.add_argument("--repository", required=True, help="the image's name, without a tag")
    parser.add_argument("--source", default="", help="the URL of the tagged tree, for the notes' links")
    parser.add_argument("folder", type=Path)
    try:
        print(*write_release(**vars(parser.parse_args())), sep="\n")
    except (SidestepError, OSError) as error:
        sys.exit(f"release: {error}")


if __name__ == "__main__":
    main()
