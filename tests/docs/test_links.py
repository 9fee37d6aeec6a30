"""Every relative link in the Markdown files leads to a file that exists, and to a heading in it."""

import collections
import itertools
import pathlib
import re
import urllib.parse

import pytest
from markdown_it import MarkdownIt

ROOT = pathlib.Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])


def tokens(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text(encoding="utf-8"))


def anchors(page):
    """The names that GitHub gives to the headings of a page."""
    counts = collections.Counter()
    for opening, heading in itertools.pairwise(tokens(page)):
        if opening.type == "heading_open":
            words = "".join(part.content for part in heading.children)
            name = re.sub(r"[^\w\- ]", "", words.lower()).replace(" ", "-")
            yield f"{name}-{counts[name]}" if counts[name] else name
            counts[name] += 1


def links(page):
    """Each relative link and image of a page, as a path and an anchor."""
    for token in tokens(page):
        for part in token.children or ():
            if part.type in ("link_open", "image"):
                url = urllib.parse.urlsplit(part.attrs["href" if part.type == "link_open" else "src"])
                if not url.scheme:
                    path = page.parent / urllib.parse.unquote(url.path) if url.path else page
                    yield path.resolve(), urllib.parse.unquote(url.fragment)


def broken_links(page):
    return [
        (path.name, anchor)
        for path, anchor in links(page)
        if not path.exists() or (anchor and anchor not in anchors(path))
    ]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_resolve(page):
    assert broken_links(page) == []


def test_the_readme_leads_to_every_page():
    readme = ROOT / "README.md"
    assert {page.resolve() for page in PAGES if page != readme} <= {path for path, _ in links(readme)}


def test_a_broken_link_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# The `stats` call\n\n[a](#the-stats-call) [b](#stats) ![c](gone.png) `[d](code.md)`\n\n"
        "| Cell |\n|---|\n| [e](gone.md) [f](page.md#the-stats-call) [g](https://example.org/gone) |\n"
    )
    assert broken_links(page) == [("page.md", "stats"), ("gone.png", ""), ("gone.md", "")]
