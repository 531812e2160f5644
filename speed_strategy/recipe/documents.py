"""The training text, as a list of documents."""

import json
from collections.abc import Iterator
from pathlib import Path

from speed_strategy.config import unknown_name_message
from speed_strategy.recipe.errors import RecipeError
from speed_strategy.recipe.sections import PYTHON_DOCS, DataSection
from speed_strategy.recipe.text import read_text

_JSON_LINES_SUFFIXES = (".jsonl", ".ndjson", ".json")


def read_documents(data: DataSection) -> list[str]:
    """Each line of a JSON-lines file is a document; any other file is one document."""
    if data.path == PYTHON_DOCS:
        return _python_docs()
    if data.path.startswith("builtin:"):
        raise RecipeError(unknown_name_message("data.path", data.path, [PYTHON_DOCS]))
    path = Path(data.path)
    text = read_text(path, "data.path")
    if path.suffix.lower() in _JSON_LINES_SUFFIXES:
        documents = list(_json_lines(text, path, data.text_field))
    else:
        documents = [text.strip()]
    documents = [document for document in documents if document.strip()]
    if not documents:
        raise RecipeError(f"{path} holds no text. Set data.path to a file that does.")
    return documents


def _json_lines(text: str, path: Path, text_field: str) -> Iterator[str]:
    # Not splitlines(), which also splits at U+2028 and others that a JSON string may hold.
    for number, line in enumerate(text.split("\n"), start=1):
        if not line.strip():
            continue
        where = f"{path}, line {number}"
        layout = f"Each line must be one whole JSON object, such as {json.dumps({text_field: 'Some text.'})}."
        try:
            record = json.loads(line)
        except json.JSONDecodeError as error:
            raise RecipeError(f"{where}, column {error.colno}: invalid JSON ({error.msg}). {layout}") from error
        except (ValueError, RecursionError) as error:
            raise RecipeError(f"{where}: invalid JSON ({error}). {layout}") from error
        if not isinstance(record, dict) or not record:
            raise RecipeError(f"{where}: found {line.strip()[:40]!r}. {layout}")
        if text_field not in record:
            raise RecipeError(f"{where}: {unknown_name_message('data.text_field', text_field, record)}")
        document = record[text_field]
        if not isinstance(document, str):
            raise RecipeError(f"{where}: {text_field!r} must be a string, but is {json.dumps(document)[:40]}.")
        try:
            document.encode()
        except UnicodeEncodeError as error:
            half = ascii(document[error.start])
            raise RecipeError(f"{where}: {half} is half of a surrogate pair, not a character. Remove it.") from error
        yield document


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
