"""The manual's links, anchors and paths lead somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("egs2/*/aac1/README.md")])
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))

# The manual also names what a run or the installation makes, and the recipe that its reader is to start.
MADE_LATER = re.compile(r"egs2/\w+/aac1/(exp|data|downloads)|egs2/mine|tools/(venv|\.torch)")


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    """The anchors that GitHub gives to a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """Each relative link of a page, as its file and its anchor."""
    found = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page))
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in found]


def named_paths(page):
    """The paths of the repository that a page names, each from the repository's root."""
    text = page.read_text()
    paths = re.findall(r"(?<![\w/.])(?:espnet2_aac|egs2|examples|tools|test|\.?ci|docs)/[\w./-]*\w", text)
    paths += [module.replace(".", "/") + ".py" for module in re.findall(r"python -m ([\w.]+)", text)]
    # A table whose heading says "in `folder/`" gives its paths within that folder.
    for folder, rows in re.findall(r"^\|.*[Ii]n `(\w+/)`.*\n((?:\|.*\n)+)", text, re.MULTILINE):
        paths += [folder + path for path in re.findall(r"`([\w/]+(?:/|\.py))`", rows)]
    if page.parent.name == "aac1":
        paths += [str(page.parent / path) for path in re.findall(r"conf/[\w.]*\w|\./\w+\.sh", text)]
    return [path for path in paths if not MADE_LATER.match(path)]


@each_page
def test_every_link_and_anchor_resolves(page):
    assert [path for path, _ in links(page) if not path.exists()] == []
    assert [(path, anchor) for path, anchor in links(page) if anchor and anchor not in anchors(path)] == []


@each_page
def test_every_path_of_the_repository_exists(page):
    assert [path for path in named_paths(page) if not (ROOT / path).exists()] == []


def test_the_readme_leads_to_every_page_of_the_manual():
    assert set(ROOT.glob("docs/*.md")) <= {path for path, _ in links(ROOT / "README.md")}


def test_the_architecture_names_every_package():
    packages = {f"espnet2_aac/{path.parent.name}/" for path in ROOT.glob("espnet2_aac/*/__init__.py")}
    assert packages <= set(named_paths(ROOT / "docs/architecture.md"))
