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


def refused_commands(text):
    """What the real parser says against the text's `sidestep ...` lines. Nothing is run.

    Inside a sentence, a command may be named without its arguments.
    """
    for start, line in re.findall(r"(?m)(^|^\$ |`)sidestep ([a-z][^`\n]*)", text):
        words, command, context = shlex.split(line, comments=True), sidestep, click.Context(sidestep)
        try:
            while isinstance(command, click.Group) and words and not words[0].startswith("-"):
                _, command, words = command.resolve_command(context, words)
            command.make_context(line, [word for word in words if word != "--help"]).close()
        except click.UsageError as error:
            if not (start == "`" and isinstance(error, click.MissingParameter)):
                yield f"{line}: {error.format_message()}"


@pytest.mark.parametrize("page", sorted(ROOT.glob("docs/*.md")), ids=lambda page: page.name)
def test_the_parser_takes_every_command_that_a_page_shows(page):
    assert list(refused_commands(page.read_text())) == []


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("$ sidestep nodes -w --gone", "No such option"),
        ("Run `sidestep mend n0`.", "No such command"),
        ("sidestep lab break n0 --fault rust  # a comment", "'rust' is not one of"),
        ("$ sidestep pause --for soon", "soon"),
        ("$ sidestep explain", "Missing argument"),
        ("Run `sidestep resume now`, or `sidestep explain`.", "unexpected extra argument"),
    ],
)
def test_a_wrong_command_is_found(text, error):
    (found,) = refused_commands(text)
    assert error in found.partition(": ")[2]
