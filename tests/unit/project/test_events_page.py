import ast
import importlib
import re

from scripts import ROOT
from sidestep.claims.core.findings import Reason

SOURCE = ROOT / "operator/sidestep"
# This hands (reason, message) pairs to a controller.
PAIR_MAKER = SOURCE / "claims/core/messages.py"


def words(node):
    texts = (n.value for n in ast.walk(node) if isinstance(n, ast.Constant) and isinstance(n.value, str))
    return {text for text in texts if re.fullmatch(r"([A-Z][a-z]+)+", text)}


def reasons_in(path):
    """The members of any class called EventReason, and the reasons that are posted as literals."""
    module = ".".join(path.relative_to(SOURCE.parent).with_suffix("").parts).removesuffix(".__init__")
    posts = "controller" in module.split(".") or module.startswith("sidestep.app.")
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ClassDef) and node.name == "EventReason":
            yield from importlib.import_module(module).EventReason
        elif isinstance(node, ast.Call) and getattr(node.func, "attr", "").lstrip("_") == "event":
            yield from (word for argument in node.args for word in words(argument))
        elif posts and isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "reason":
            yield from words(node.value)
        elif path == PAIR_MAKER and isinstance(node, ast.Tuple) and len(node.elts) == 2:
            yield from words(node.elts[0])


def reasons_in_the_code():
    return {*Reason, *(reason for path in SOURCE.rglob("*.py") for reason in reasons_in(path))}


def test_the_page_lists_exactly_the_reasons_that_are_posted():
    terms = re.findall(r"^- (`.*?): ", (ROOT / "docs/reference/events.md").read_text(), re.M | re.S)
    listed = re.findall(r"`(\w+)`", " ".join(terms))
    assert sorted(listed) == sorted(reasons_in_the_code())
