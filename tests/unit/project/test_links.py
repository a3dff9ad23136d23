"""Every relative link and anchor in the Markdown files leads somewhere."""

import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

ROOT = Path(__file__).parents[3]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("[!.]*/**/*.md")])


def prose(page):
    return re.sub(r"(?ms)^ *```.*?^ *```", "", page.read_text())


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"(?m)^#+ +(.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.strip().lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    broken = []
    for link in re.findall(r"\]\(([^)\s]+)", re.sub(r"`[^`]*`", "", prose(page))):
        url = urlsplit(link)
        target = page.parent / unquote(url.path) if url.path else page
        if not url.scheme and not (target.exists() and (not url.fragment or url.fragment in anchors(target))):
            broken.append(link)
    return broken


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    assert broken_links(page) == []


def test_a_missing_file_or_heading_is_found(tmp_path):
    page = tmp_path / "a.md"
    page.write_text(
        "# The `x.y` flag\n```sh\n# comment\n```\n"
        "[a](#the-xy-flag) [b](a.md#comment) [c](b.md) [d](https://example.com/d) `[e](e.md)`\n"
    )
    assert broken_links(page) == ["a.md#comment", "b.md"]
