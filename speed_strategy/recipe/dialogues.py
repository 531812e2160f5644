"""Conversations, and prompts with responses, to token ids of which only the answers are targets."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from speed_strategy.recipe.data_files import find_files, is_json_lines
from speed_strategy.recipe.encoding import Encoded
from speed_strategy.recipe.errors import RecipeError, blame
from speed_strategy.recipe.json_lines import Line, read_lines
from speed_strategy.recipe.sections import CHATML, NO_TEMPLATE, DataSection
from speed_strategy.recipe.text import read_text
from speed_strategy.recipe.tokenizer import Tokenizer

_CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)

# A text, and where its answers start and stop.
_Example = tuple[str, list[tuple[int, int]]]


def holds_dialogues(data: DataSection) -> bool:
    """What data.format says, or else the first line of data.path."""
    if data.format != "auto":
        return data.format == "chat"
    path = find_files(data.path, "data.path")[0]
    if not is_json_lines(path) or (line := next(read_lines(path, "data.path"), None)) is None:
        return False
    defaults, keys = DataSection(), ("messages_field", "prompt_field", "response_field")
    if any(getattr(data, key) != getattr(defaults, key) for key in keys):
        return True
    return data.text_field not in line.fields and any(getattr(data, key) in line.fields for key in keys)


def chat_template(name: str | None, tokenizer: Tokenizer) -> str | None:
    """The Jinja text that data.chat_template stands for."""
    if name is None:
        return tokenizer.chat_template
    if name == NO_TEMPLATE:
        return None
    if name != CHATML:
        return read_text(Path(name), "data.chat_template")
    # A model that has always seen a start token does poorly without one.
    has_start = tokenizer.encode("a") != tokenizer.encode_with_ends("a", adds_start=False)[0]
    return "{{ bos_token }}" * has_start + _CHATML


def encode_prompt(text: str, template: str | None, tokenizer: Tokenizer) -> list[int]:
    """The ids after which a model that was trained with `template` answers `text`."""
    if template is None:
        return tokenizer.encode(text)
    prompt = tokenizer.render([{"role": "user", "content": text}], template, opens_answer=True)
    return tokenizer.encode_with_ends(prompt, adds_start=False)[0]


def end_of_turn(template: str, tokenizer: Tokenizer) -> int | None:
    """The first special token that `template` writes after an answer. Any other could be part of the answer."""
    answer = "The answer ends here"
    messages = [{"role": "user", "content": "A question"}, {"role": "assistant", "content": answer}]
    closing = tokenizer.render(messages, template, opens_answer=False).partition(answer)[2]
    return next(filter(tokenizer.is_special, tokenizer.encode_with_ends(closing, adds_start=False)[0]), None)


def encode_dialogues(
    files: Sequence[Path], data: DataSection, template: str | None, tokenizer: Tokenizer, key: str
) -> Iterator[Encoded]:
    for path in files:
        if not is_json_lines(path):
            raise RecipeError(
                f"{key} has chats or responses, which come as JSON, but {path} is no .jsonl or .json file."
            )
        for line in read_lines(path, key):
            with blame(f"{line.where}: cannot make text of this line", "Correct it, or data.chat_template."):
                for text, answers in _examples(line, data, template, tokenizer):
                    # A template writes the start token itself.
                    yield _encode(line.require_characters(text), answers, tokenizer, adds_start=template is None)


def _examples(line: Line, data: DataSection, template: str | None, tokenizer: Tokenizer) -> Iterator[_Example]:
    has_pair = data.prompt_field in line.fields or data.response_field in line.fields
    if line.fields.get(data.messages_field) is not None or not has_pair:
        messages = _messages(line, data.messages_field)
    else:
        prompt = line.text(data.prompt_field, "data.prompt_field")
        response = line.text(data.response_field, "data.response_field")
        if template is None:
            yield prompt + response, [(len(prompt), len(prompt) + len(response))]
            return
        messages = [{"role": "user", "content": prompt}, {"role": "assistant", "content": response}]
    if template is None:
        raise line.error(f"A conversation needs a chat template. Set data.chat_template to {CHATML} or a Jinja file.")
    yield from _rendered(messages, line.fields.get("tools") or None, template, tokenizer)


def _messages(line: Line, field: str) -> list[dict[str, Any]]:
    messages = line.get(field, "data.messages_field")
    for message in messages if isinstance(messages, list) else [None]:
        if not (isinstance(message, dict) and isinstance(message.get("role"), str) and _says_something(message)):
            found = json.dumps(message or messages)[:60]
            raise line.error(f'{field!r} must be a list of {{"role": "...", "content": "..."}}, but has {found}.')
    if not _answer_turns(messages):
        raise line.error(
            f"{field!r} has no answer to learn: after the first message, none has the role 'assistant' and a weight "
            "other than 0."
        )
    return [_with_plain_text(message) for message in messages]


def _answer_turns(messages: list[dict[str, Any]]) -> list[int]:
    later = enumerate(messages[1:], start=1)
    return [turn for turn, message in later if message["role"] == "assistant" and message.get("weight") != 0]


def _with_plain_text(message: dict[str, Any]) -> dict[str, Any]:
    """Many templates would print a list of parts as Python does, brackets and all."""
    parts = message.get("content")
    if isinstance(parts, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in parts):
        return message | {"content": "".join(part["text"] for part in parts)}
    return message


def _says_something(message: dict[str, Any]) -> bool:
    return isinstance(message.get("content"), str | list) or bool(message.get("tool_calls"))


def _rendered(messages: list[dict[str, Any]], tools: Any, template: str, tokenizer: Tokenizer) -> Iterator[_Example]:
    """An answer is what the template adds to the prompt that the model would be given for it.

    Some templates rewrite earlier turns, to drop their reasoning for instance. Each such turn ends an example, so
    that every answer is learnt after the very text that comes before it in use.
    """
    text = ""
    answers: list[tuple[int, int]] = []
    for turn in _answer_turns(messages):
        prompt = tokenizer.render(messages[:turn], template, opens_answer=True, tools=tools)
        longer = tokenizer.render(messages[: turn + 1], template, opens_answer=False, tools=tools)
        if not longer.startswith(text):
            yield text, answers
            answers = []
        differences = (at for at, (a, b) in enumerate(zip(prompt, longer, strict=False)) if a != b)
        start = len(prompt) if longer.startswith(prompt) else next(differences, len(longer))
        text = longer
        answers.append((start, len(text)))
    yield text, answers


def _encode(text: str, answers: list[tuple[int, int]], tokenizer: Tokenizer, adds_start: bool) -> Encoded:
    """The text is tokenised whole, as it will be in use. A token goes with its last character."""
    ids, ends = (np.array(values, np.int32) for values in tokenizer.encode_with_ends(text, adds_start))
    masks = [(start < ends) & (ends <= stop) for start, stop in answers]
    targets = np.any(masks, axis=0)
    if tokenizer.end_id in ids[masks[-1]]:
        return Encoded(ids, targets)
    # Without this the model would never learn to stop.
    return Encoded(np.append(ids, tokenizer.end_id), np.append(targets, True))
