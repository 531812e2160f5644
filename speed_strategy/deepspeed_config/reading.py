"""Reads a config's JSON file, with errors that give the line."""

import json
import os
import re
import reprlib
from collections.abc import Mapping
from typing import Any

MAX_BYTES = 2**20
MAX_DEPTH = 16

ConfigLike = str | os.PathLike | dict[str, Any]

_TOKEN = re.compile(r'("(?:[^"\\]|\\.)*")(\s*:)?|[\[\]{}]')


def read_config(config: ConfigLike) -> tuple[Mapping[str, Any], str]:
    """The config's values, and what to call it in messages."""
    if isinstance(config, Mapping):
        return config, "the DeepSpeed config"
    if not isinstance(config, str | os.PathLike):
        raise TypeError(f"config must be the path of a DeepSpeed config, or a dict, but is {reprlib.repr(config)}.")
    path = os.fspath(config)
    values = _parse(_read(path), path)
    if not isinstance(values, dict):
        raise ValueError(f"{path} holds no DeepSpeed config, which is a JSON object: {{...}}.")
    return values, path


def _read(path: str) -> str:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ValueError(f"Cannot read the DeepSpeed config at {path}: {error.strerror}.") from error
    if len(data) > MAX_BYTES:
        raise ValueError(f"{path} is larger than 1 MiB, the limit for a DeepSpeed config. Is it the right file?")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}, line {line}: the config is not UTF-8 text. Save it as UTF-8.") from None


def _parse(text: str, path: str) -> Any:
    try:
        values = json.loads(text)
    except json.JSONDecodeError as error:
        # DeepSpeed itself lets these pass.
        hint = "JSON has no comments, and no comma before a closing bracket."
        place = f"{path}, line {error.lineno}, column {error.colno}"
        raise ValueError(f"{place}: invalid JSON: {error.msg}. {hint}") from None
    except ValueError:
        raise ValueError(f"{path}: invalid JSON: a number has thousands of digits.") from None
    except RecursionError:
        values = None  # The next check finds the line.
    _check_structure(text, path)
    return values


def _check_structure(text: str, path: str) -> None:
    """The parser keeps the last of two equal keys without a word, and its hooks know no lines."""
    keys: list[set[str]] = []
    for token in _TOKEN.finditer(text):
        problem = None
        if token[2]:
            key = json.loads(token[1])
            problem = f"the key {key!r} appears twice. Keep one" if key in keys[-1] else None
            keys[-1].add(key)
        elif token[0] in ("{", "["):
            keys.append(set())
            problem = f"nested more than {MAX_DEPTH} deep, which is the limit" if len(keys) > MAX_DEPTH else None
        elif not token[1]:
            keys.pop()
        if problem:
            line = text.count("\n", 0, token.start()) + 1
            raise ValueError(f"{path}, line {line}: {problem}.")
