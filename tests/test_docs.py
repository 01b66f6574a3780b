"""The manual agrees with itself and with the code."""

import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import qwen3next_ggml as qn
from qwen3next_ggml.cli import COMMANDS

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])


def text_of(path):
    return (ROOT / path).read_text(encoding="utf-8")


def prose(page):
    return re.sub(r"^```.*?^```", "", text_of(page), flags=re.M | re.S)


def links(page):
    """Each as the file and the anchor."""
    found = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page))
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in found]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def sources():
    patterns = ("qwen3next_ggml/**/*.py", "csrc/**/*.[ch]*", "tests/**/*.py", "tools/[!_]*")
    return "".join(text_of(path) for pattern in patterns for path in ROOT.glob(pattern))


def test_links_lead_somewhere():
    broken = [
        f"{page.name}: {target.name}#{anchor}"
        for page in PAGES
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert not broken


def test_every_page_and_result_is_used():
    linked = {target for page in PAGES for target, _ in links(page) if target != page}
    assert not set(ROOT.glob("docs/**/*.md")) - linked
    shown = set(re.findall(r"[\w-]+\.jsonl", "".join(map(text_of, PAGES))))
    assert not {path.name for path in ROOT.glob("docs/results/*")} - shown


def test_the_table_of_variables_is_complete():
    read = re.findall(r'(?:getenv\(|environ\.get\(|\$\{)"?(QWEN3NEXT_\w+)', sources())
    assert set(read) == set(re.findall(r"QWEN3NEXT_\w+", text_of("docs/environment.md")))


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("docs/commands.md", list(COMMANDS)),
        ("docs/library.md", list(inspect.signature(qn.Model).parameters)[1:]),
    ],
)
def test_commands_and_arguments_are_listed(page, names):
    assert not [name for name in names if f"`{name}`" not in text_of(page)]


def test_the_table_of_sizes_follows_the_shapes():
    table = subprocess.check_output([sys.executable, ROOT / "tools/model_memory.py"], text=True)
    assert "80B" in table and table in text_of("docs/models.md")
