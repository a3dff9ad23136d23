import re

from scripts import ROOT
from sidestep.steering.core.reasons import BlockReason


def test_the_manual_lists_exactly_the_reasons_for_which_a_pod_stays():
    section = (
        (ROOT / "docs/reference/steering.md").read_text().partition("## Evictions")[2].partition("\n## ")[0]
    )
    cells = re.findall(r"^\| (`.*?) \|", section, re.M)
    assert sorted(re.findall(r"\w+", " ".join(cells))) == sorted(BlockReason)
