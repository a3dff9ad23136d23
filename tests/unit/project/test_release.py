"""What a release refuses, its notes, and the tool that `make image` picks."""

import shutil
import subprocess

import pytest

from scripts import ROOT, VERSION, release
from sidestep.model.base.errors import SidestepError

CHANGELOG = """# Changelog

## Unreleased

- Next.

## 1.2.30

## 1.2.3 (2030-01-01)

### Steps

- This.

## From long ago

- That.

## 1.2.2

- Before.
"""


def test_an_entry_ends_at_the_next_version():
    entry = "### Steps\n\n- This.\n\n## From long ago\n\n- That.\n"
    assert release.changelog_entry(CHANGELOG, "1.2.3") == entry
    assert release.changelog_entry(CHANGELOG, "1.2.2") == "- Before.\n"


@pytest.mark.parametrize("version", ["1.2.30", "1.2", "1.2.4"])
def test_an_empty_or_missing_entry_is_refused(version):
    with pytest.raises(SidestepError, match=f"no entry under `## {version}`"):
        release.changelog_entry(CHANGELOG, version)


def test_only_relative_links_are_changed():
    entry = "[a](docs/a.md#b) [c](https://example.org/c) [d](#d)"
    assert release.notes(entry, "example.com/s", "https://example.com/v1/").endswith(
        "[a](https://example.com/v1/docs/a.md#b) [c](https://example.org/c) [d](#d)"
    )


@pytest.mark.parametrize(
    ("tag", "repository", "error"),
    [
        (VERSION, "example.com/s", f"the tag must be v{VERSION}"),
        (f"v{VERSION}0", "example.com/s", f"the tag must be v{VERSION}"),
        (f"v{VERSION}", "example.com/Team/s", "in lower case"),
        (f"v{VERSION}", "example.com/s:1", "with no tag"),
        (f"v{VERSION}", "example.com:5000/a-team/s", "CHANGELOG.md has no entry"),
    ],
)
def test_a_refused_release_writes_nothing(tmp_path, monkeypatch, tag, repository, error):
    (tmp_path / "CHANGELOG.md").write_text("## Unreleased\n\n- Next.\n")
    monkeypatch.setattr(release, "ROOT", tmp_path)
    with pytest.raises(SidestepError, match=error):
        release.write_release(tmp_path / "dist", tag=tag, repository=repository)
    assert not (tmp_path / "dist").exists()


def make_image(folder, statuses):
    """Run `make image` with only stand-ins on PATH, which print their arguments and exit with a status."""
    (folder / "sed").symlink_to(shutil.which("sed"))
    for tool, status in statuses.items():
        (folder / tool).write_text(f'#!/bin/sh\necho {tool} "$@"\nexit {status}\n')
        (folder / tool).chmod(0o755)
    command = [shutil.which("make"), "--silent", "image"]
    return subprocess.run(command, cwd=ROOT, env={"PATH": str(folder)}, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("statuses", "picked"),
    [
        ({"docker": 0, "podman": 0}, "docker"),
        ({"docker": 1, "podman": 0, "buildah": 0}, "podman"),
        ({"docker": 1, "buildah": 0}, "buildah"),
    ],
)
def test_make_image_uses_the_first_tool_that_works(tmp_path, statuses, picked):
    expected = f"{picked} build --tag {release.LOCAL_REPOSITORY}:{VERSION} .\n"
    assert make_image(tmp_path, statuses).stdout == expected


def test_make_image_says_when_no_tool_works(tmp_path):
    result = make_image(tmp_path, {"docker": 1})
    assert result.returncode and "found no docker, podman or buildah" in result.stderr
