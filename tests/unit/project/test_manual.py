"""Lists in the manual are complete, and the commands that it shows exist."""

import re
import shlex

import click
import msgspec
import pytest
import yaml

from scripts import ROOT
from sidestep.admin.doctor.checks import _CHECKS
from sidestep.app.main import sidestep
from sidestep.model.crds.policy import DEFAULTS, parse_settings


def test_contributing_lists_every_make_target():
    (targets,) = re.findall(r"(?m)^\.PHONY: (.*)", (ROOT / "Makefile").read_text())
    listed = re.findall(r"(?m)^\| `make ([\w-]+)`", (ROOT / "CONTRIBUTING.md").read_text())
    assert sorted(listed) == sorted(targets.split())


def test_troubleshooting_lists_every_check_of_doctor():
    assert re.findall(r"(?m)^\| `(\w+)` \|", (ROOT / "docs/troubleshooting.md").read_text()) == list(_CHECKS)


def test_the_sample_policy_has_every_field_at_its_default():
    sample = re.search(r"(?s)```yaml\n(.*?)```", (ROOT / "docs/reference/policies.md").read_text())[1]
    spec = yaml.safe_load(sample)["spec"]
    crds = [yaml.safe_load(path.read_text())["spec"] for path in ROOT.glob("crds/*.yaml")]
    (crd,) = [crd for crd in crds if crd["names"]["kind"] == "SidestepPolicy"]
    fields = crd["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"]["properties"]
    assert spec.keys() == fields.keys()
    for section in ("eviction", "nodeHealth", "resourceClaims", "quota"):
        assert spec[section].keys() == fields[section]["properties"].keys()
    assert msgspec.structs.asdict(parse_settings(spec)) == msgspec.structs.asdict(DEFAULTS)


def commands(group, path="sidestep"):
    for name in group.list_commands(click.Context(group)):
        command = group.get_command(click.Context(group), name)
        yield f"{path} {name}", command
        if isinstance(command, click.Group):
            yield from commands(command, f"{path} {name}")


def test_each_flag_is_under_its_command_or_among_the_shared_ones():
    page = (ROOT / "docs/reference/commands.md").read_text()
    sections = dict(section.split("\n", 1) for section in page.split("\n## "))
    for path, command in commands(sidestep):
        listed = re.findall(r"--?[\w-]+", sections[path] + sections["Shared flags"])
        options = [param for param in command.params if isinstance(param, click.Option) and not param.hidden]
        assert [option.opts for option in options if set(option.opts).isdisjoint(listed)] == [], path
    assert page.count("- `--kubeconfig") == 1


def unknown_words(text):
    """The commands and flags in the text's `sidestep ...` lines that the command line does not have."""
    for line in re.findall(r"(?m)(?:^|^\$ |`)sidestep ([a-z][^`\n]*)", text):
        name, *words = shlex.split(line, comments=True)
        command = sidestep.get_command(click.Context(sidestep), name)
        if command is None:
            yield name
            continue
        if isinstance(command, click.Group) and words:
            command = command.get_command(click.Context(command), words[0]) or command
        flags = {flag for param in command.params for flag in (*param.opts, *param.secondary_opts)}
        yield from (word for word in words if re.match(r"--?\w", word) and word.split("=")[0] not in flags)


@pytest.mark.parametrize("page", sorted(ROOT.glob("docs/*.md")), ids=lambda page: page.name)
def test_a_page_shows_only_commands_and_flags_that_exist(page):
    assert list(unknown_words(page.read_text())) == []


def test_an_unknown_command_or_flag_is_found():
    text = "$ sidestep nodes -w --gone\nRun `sidestep mend n0`, or `sidestep lab mend --zone a`."
    assert list(unknown_words(text)) == ["--gone", "mend"]
