"""Checks the links in the docs, and the pages that source files reference."""

import re
from collections import Counter
from pathlib import Path
from urllib.parse import unquote, urlsplit

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("model_cards/**/*.md")]


def parse_page(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def get_links(page):
    inline_tokens = (child for token in parse_page(page) for child in token.children or ())
    return [target for child in inline_tokens if (target := child.attrs.get("href") or child.attrs.get("src"))]


def get_anchors(page):
    """Returns the anchors that GitHub generates from headings. Duplicates get a numeric suffix."""
    parsed = parse_page(page)
    titles = (parsed[index + 1].children for index, token in enumerate(parsed) if token.type == "heading_open")
    texts = ("".join(child.content for child in title).lower() for title in titles)
    counts = Counter(re.sub(r"[^\w\- ]", "", text).replace(" ", "-") for text in texts)
    return {f"{name}-{repeat}" if repeat else name for name, count in counts.items() for repeat in range(count)}


def link_resolves(page, link):
    path, _, anchor = unquote(link).partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in get_anchors(target))


def test_relative_links_and_anchors_resolve():
    relative_links = [(page, link) for page in PAGES for link in get_links(page) if not urlsplit(link).scheme]
    assert relative_links
    assert [f"{page.relative_to(ROOT)}: {link}" for page, link in relative_links if not link_resolves(page, link)] == []


def test_pages_referenced_in_source_exist():
    directories = "hf_rope_ext", "benchmarks", "examples", "experiments"
    patterns = [f"{directory}/**/*.{suffix}" for directory in directories for suffix in ("py", "yaml")]
    files = [file for pattern in patterns for file in ROOT.glob(pattern)]
    referenced = {name for file in files for name in re.findall(r"docs/[\w/-]+\.md", file.read_text(encoding="utf-8"))}
    assert referenced
    assert [name for name in referenced if not (ROOT / name).exists()] == []
