"""The manual's links lead somewhere, and the messages that it quotes are the source's."""

import ast
import functools
import re
from collections import Counter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = ["README.md", "CHANGELOG.md", *sorted(f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md"))]
SOURCE_FOLDERS = "app", "deployments", "engines", "parley"
GAP = "…"
QUOTED = re.findall(r"^\| `([^`]+)` \|", (ROOT / "docs/troubleshooting.md").read_text(), re.M)


def prose(path):
    return re.sub(r"^ *```.*?^ *```", "", path.read_text(), flags=re.M | re.S)


@functools.cache
def anchors(path):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(path), re.M)
    counts = Counter(re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings)
    return {f"{name}-{number}" if number else name for name, count in counts.items() for number in range(count)}


def links(page):
    """The relative ones."""
    targets = re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(ROOT / page)))
    return [target for target in targets if not re.match(r"\w+:", target)]


def resolves(page, link):
    file, _, anchor = link.partition("#")
    target = (ROOT / page).parent / file if file else ROOT / page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES)
def test_links_and_anchors_resolve(page):
    assert not [link for link in links(page) if not resolves(page, link)]


def test_a_broken_link_would_be_noticed():
    assert "docs/concepts.md" in links("README.md") and resolves("README.md", "docs/concepts.md#keys-and-limits")
    assert not resolves("README.md", "docs/concepts.md#nowhere") and not resolves("README.md", "docs/nowhere.md")


def test_the_readme_leads_to_every_page():
    assert set(PAGES) - set(links("README.md")) == {"README.md"}


def strings(node):
    """Each string below the node, other than docstrings, with a gap for whatever is filled in."""
    match node:
        case ast.Expr(value=ast.Constant()):
            pass
        case ast.Constant(value=str(text)):
            yield re.sub(r"%[sdrg]", GAP, text)
        case ast.JoinedStr(values=parts):
            yield "".join(part.value if isinstance(part, ast.Constant) else GAP for part in parts)
        case _:
            for child in ast.iter_child_nodes(node):
                yield from strings(child)


@functools.cache
def messages():
    files = (path for folder in SOURCE_FOLDERS for path in (ROOT / folder).rglob("*.py"))
    texts = (text for path in files for text in strings(ast.parse(path.read_text())))
    return re.sub(rf"{GAP}( ?{GAP})+", GAP, "\n".join(texts))


def test_troubleshooting_quotes_messages():
    assert len(QUOTED) > 20


@pytest.mark.parametrize("message", QUOTED)
def test_a_quoted_message_stands_in_the_source(message):
    is_found = message in messages()  # or a failure would print them all
    assert is_found
