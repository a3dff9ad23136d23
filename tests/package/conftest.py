import pytest

from scripts import ROOT, VERSION
from scripts.debian import run


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    """The folder that `make release-files` fills, for an image in registry.example.com/team/sidestep."""
    folder = tmp_path_factory.mktemp("release") / "dist"
    variables = [f"TAG=v{VERSION}", "REPOSITORY=registry.example.com/team/sidestep", f"DIST={folder}"]
    run(["make", "release-files", *variables, "SOURCE=https://example.com/tree"], cwd=ROOT)
    return folder
