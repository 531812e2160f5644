import re

import pytest
from support.pages import PAGES, ROOT, examples


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("name", sorted(PAGES))
def test_every_mark_has_its_example_and_every_link_its_target(name):
    text = PAGES[name].read_text(encoding="utf-8")
    prose = re.sub(r"```.*?```|`.*?`", "", text, flags=re.DOTALL)
    assert prose.count("<!-- example") == len(examples(name))
    for file, anchor in re.findall(r"\]\((?!\w+:)([^)#\s]*)#?([^)\s]*)\)", prose):
        target = PAGES[name].parent / file if file else PAGES[name]
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


@pytest.mark.parametrize("folder", ["speed_strategy", "csrc", "recipes", "benchmarks", "tests", ".ci"])
def test_every_page_that_code_names_exists(folder):
    missing = [
        f"{file.relative_to(ROOT)}: {name}"
        for file in (ROOT / folder).rglob("*")
        if file.is_file() and file.suffix in ("", ".py", ".yaml", ".h", ".cpp", ".cu")
        for name in re.findall(r"\bdocs/[\w/-]+\.md", file.read_text(encoding="utf-8", errors="replace"))
        if name not in PAGES
    ]
    assert not missing


def test_readme_links_to_every_page():
    readme = PAGES["README.md"].read_text(encoding="utf-8")
    assert not [name for name in PAGES if name != "README.md" and f"]({name}" not in readme]
