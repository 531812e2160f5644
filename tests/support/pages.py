"""The code in the docs."""

import importlib.metadata
import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
# Looking for the module would find the folder tests/composer.
HAS_COMPOSER = any(importlib.metadata.distributions(name="mosaicml"))
PAGES = {page.relative_to(ROOT).as_posix(): page for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"))}
_BLOCK = re.compile(r"^(<!-- example(?:: (.+?)| \+ (.+?))? -->\n+)?```(\w*)\n((?:.*\n)*?)```$", re.MULTILINE)


def _blocks(name):
    return _BLOCK.findall(PAGES[name].read_text(encoding="utf-8"))


def examples(name):
    """For each marked block: the file to write it to, what to add to `speed run`, its language and its text."""
    return [rest for mark, *rest in _blocks(name) if mark]


def fragments(name):
    """The Python blocks with no mark. They use names that the reader's own code would have."""
    return [text for mark, _, _, language, text in _blocks(name) if language == "python" and not mark]


def needs_composer(text):
    code = re.sub(r"# .*", "", text)
    return re.search(r"(import|from) composer|speed_strategy.composer|Speed\(|backend[=:] ?composer", code) is not None
