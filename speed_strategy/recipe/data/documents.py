"""The training text, a document at a time."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from speed_strategy.recipe.data.files import BUILT_IN, is_json_lines
from speed_strategy.recipe.data.json_records import Line, read_lines
from speed_strategy.recipe.text import open_text, require_utf8

# A document's text in parts, since a file may be one document and larger than memory. It has none if it is blank.
Document = Iterable[str]

_BLOCK = 2**16


def read_documents(
    files: Sequence[Path], text_field: str, key: str, check: Callable[[Line], None] = lambda line: None
) -> Iterator[Document]:
    """Each line of a JSON-lines file is a document; any other file is one document."""
    for path in files:
        if path == BUILT_IN:
            yield from ([text] for text in _python_docs())
        elif is_json_lines(path):
            for line in read_lines(path, key):
                check(line)
                if (text := line.text(text_field, "data.text_field")).strip():
                    yield [text]
        else:
            yield _stripped(_blocks(path, key))


def _blocks(path: Path, key: str) -> Iterator[str]:
    line = 1
    with open_text(path, key) as file:
        while block := file.read(_BLOCK):
            yield require_utf8(block, path, line, key)
            line += block.count("\n")


def _stripped(blocks: Iterable[str]) -> Iterator[str]:
    """Without the white space at the start of the first and the end of the last."""
    held: list[str] = []
    for block in blocks:
        block = block if held else block.lstrip()
        if body := block.rstrip():
            yield from held
            yield body
            held = [block[len(body) :]]
        elif held:
            held.append(block)


def _python_docs() -> list[str]:
    """The topics of Python's `help()`. They overlap, so repeats are dropped: none may leak into validation."""
    from pydoc_data.topics import topics

    seen: set[str] = set()
    documents = []
    for _, topic in sorted(topics.items()):
        paragraphs = []
        for paragraph in topic.strip().split("\n\n"):
            if paragraph not in seen:
                seen.add(paragraph)
                paragraphs.append(paragraph)
        if paragraphs:
            documents.append("\n\n".join(paragraphs))
    return documents
