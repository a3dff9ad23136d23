import importlib
import json
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from sidestep._compat import MOVED, RENAMED
from tests.support.surface import parameters

ROOT = Path(__file__).parents[2]
RELEASED = json.loads((ROOT / "tests/data/released-321ff49.json").read_text())


def accepts(new, old):
    """Whether every call that the old parameters took still works: new ones are keywords with defaults."""
    optional = {name.rstrip("=") for name in old if not name.endswith("=")}
    new = [name.rstrip("=") if name.rstrip("=") in optional else name for name in new]

    def split(names):
        at = next((i for i, name in enumerate(names) if name.startswith("*")), len(names))
        return names[:at], set(names[at:]) - {"*"}

    (old_order, old_keywords), (new_order, new_keywords) = split(old), split(new)
    added = [*new_order[len(old_order) :], *(new_keywords - old_keywords)]
    kept = new_order[: len(old_order)] == old_order and old_keywords <= new_keywords
    return kept and all(name.endswith("=") or name.startswith("*") for name in added)


@pytest.mark.parametrize(
    ("new", "verdict"),
    [
        ("a b= * c", True),
        ("a b= * c d=", True),
        ("a= b= * c=", True),
        ("a b * c", False),
        ("b= a * c", False),
        ("a * b= c", False),
        ("a b= * c d", False),
        ("a b=", False),
    ],
)
def test_the_comparison_of_parameters(new, verdict):
    assert accepts(new.split(), ["a", "b=", "*", "c"]) is verdict


@pytest.mark.parametrize("module", RELEASED)
def test_every_released_name_resolves_with_its_old_parameters(module):
    loaded = importlib.import_module(module)
    for path, old in RELEASED[module].items():
        thing = loaded
        for name in path.split("."):
            thing = getattr(thing, name)
        assert old is None or accepts(parameters(thing), old.split()), f"{path}({old})"


def test_an_old_name_is_the_new_object():
    from sidestep.cluster.writer import Withheld, preconditions

    from sidestep.kube import client
    from sidestep.runtime import writer

    assert Withheld is writer.WriteSkipped
    assert preconditions is client.preconditions


def test_patching_an_old_name_reaches_the_new_module_and_is_undone():
    from sidestep.steering.core import cache

    original = cache.DetourCache
    with mock.patch("sidestep.steering.memory.Memory", "patched"):
        assert cache.DetourCache == "patched"
    assert cache.DetourCache is original


def test_a_star_import_has_old_and_new_names():
    names = {}
    exec("from sidestep.steering.subject import *", names)
    assert names["Subject"] is names["PodWorkload"]
    assert "subject_of" in names


def test_importing_an_old_submodule_leaves_the_real_one_in_place():
    from sidestep.handlers.steering import survey  # noqa: F401

    from sidestep.steering import controller

    importlib.import_module("sidestep.handlers.steering.metrics")
    assert controller.metrics.__name__ == "sidestep.steering.controller.metrics"


def test_old_packages_give_their_old_submodules():
    code = (
        "from sidestep.handlers.steering import survey, announce, workloads\n"
        "from sidestep.cluster.checkup import operator, examine\n"
        "from sidestep.handlers.quota import ledgers\n"
        "print(survey.survey.__name__, announce.plan.__name__, workloads.Workloads.__name__,"
        " operator.judge_gates.__name__, ledgers.swap.__name__)"
    )
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert printed.stdout == "survey plan WorkloadController judge_gates swap\n", printed.stderr


def test_an_old_package_gives_its_modules_as_attributes():
    code = (
        "import sidestep.handlers.app, sidestep.steering.plan; print(sidestep.steering.plan.decide.__name__)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "decide\n"


def test_unknown_paths_and_names_still_fail():
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("sidestep.cluster.nothing")
    with pytest.raises(ImportError):
        from sidestep.cluster.writer import Nothing  # noqa: F401


def test_no_real_file_hides_an_alias():
    package = ROOT / "operator/sidestep"
    paths = [package / old.replace(".", "/") for old in MOVED]
    assert not [p for p in paths if p.with_suffix(".py").exists() or (p / "__init__.py").exists()]


def test_only_the_alias_module_and_this_test_name_an_old_path():
    dotted = "|".join(re.escape(old) for old in MOVED)
    files = "|".join(re.escape(old.replace(".", "/")) for old in MOVED)
    old = re.compile(
        rf"sidestep[./]({dotted}|{files})\b(?![./]?\w)|sidestep\.({dotted})\.|(?<![\w/])({files})\.py"
        rf"|(class|import) ({'|'.join(RENAMED)})\b"
    )
    allowed = ("_compat.py", "test_compat.py", "released-321ff49.json")
    folders = ("operator", "tests", "benchmarks", "scripts", "docs", "manifests", ".github", ".ci")
    paths = [*ROOT.glob("*.*"), *(path for folder in folders for path in (ROOT / folder).rglob("*"))]
    texts = (p for p in paths if p.suffix in (".py", ".md", ".yaml", ".toml") and p.name not in allowed)
    assert not [(path.name, found[0]) for path in texts if (found := old.search(path.read_text()))]
