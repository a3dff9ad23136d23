"""The files and folders that docs/architecture.md names exist."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[3]
SOURCE = ROOT / "operator/sidestep"
PAGE = (ROOT / "docs/architecture.md").read_text()


def missing(text):
    cited = re.findall(r"`([\w./-]+(?:/|\.py|\.yaml|\.md))`", text)
    return [path for path in cited if not ((SOURCE / path).exists() or (ROOT / path).exists())]


def test_every_cited_path_exists():
    assert missing(PAGE) == []


def test_a_missing_path_is_found():
    assert missing("`app/main.py`, `app/gone.py`, `tests/unit/`, `gone/`, `runtime.clock`") == [
        "app/gone.py",
        "gone/",
    ]


def test_the_tree_shows_every_package():
    packages = {path.parent.name for path in SOURCE.glob("*/__init__.py")}
    assert set(re.findall(r"(?m)^(\w+)/ ", PAGE)) == packages
