import ast
import re

from scripts import ROOT
from sidestep.claims.core.findings import Reason
from sidestep.claims.core.messages import EventReason

SOURCE = ROOT / "operator/sidestep"
# These hand (reason, message) pairs to a handler.
PAIR_MAKERS = ("model/optin.py", "claims/core/messages.py")


def words(node):
    texts = (n.value for n in ast.walk(node) if isinstance(n, ast.Constant) and isinstance(n.value, str))
    return {text for text in texts if re.fullmatch(r"([A-Z][a-z]+)+", text)}


def reasons_in_the_code():
    found = {*Reason, *EventReason}
    for path in (*SOURCE.glob("*/controller/*.py"), *SOURCE.glob("app/*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Call) and getattr(node.func, "attr", "").lstrip("_") == "event":
                found.update(*map(words, node.args))
            elif isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "reason":
                found |= words(node.value)
    for name in PAIR_MAKERS:
        for node in ast.walk(ast.parse((SOURCE / name).read_text())):
            if isinstance(node, ast.Tuple) and len(node.elts) == 2:
                found |= words(node.elts[0])
    return found


def test_the_page_lists_exactly_the_reasons_that_are_posted():
    listed = re.findall(r"^\| `(\w+)`", (ROOT / "docs/events.md").read_text(), re.M)
    assert sorted(listed) == sorted(reasons_in_the_code())
