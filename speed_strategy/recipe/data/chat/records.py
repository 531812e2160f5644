"""What the fields of a record mean. Whatever has no meaning here is either named to the user or refused."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from speed_strategy.config import unknown_name_message
from speed_strategy.recipe.config.data import DataSection
from speed_strategy.recipe.data.json_records import Line

Message = dict[str, Any]

# Templates differ in which of these they read, so a message has its reasoning under all.
REASONING = ("reasoning_content", "thinking", "reasoning")
# The last three are some templates' names for a tool's result.
_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython", "observation", "environment")
_ALIASES = {"function": "tool", "model": "assistant"}
_PARTS = re.compile(r"(input_|output_)?(text|thinking|reasoning|image|audio|video|file)(_url)?")
_MEDIA = {f"{kind}{end}" for kind in ("image", "audio", "video") for end in ("", "s", "_url", "_urls", "_path")}
_SYSTEM = ("system", "system_prompt")
_CALL_KEYS = {"name", "arguments", "id", "type"}


@dataclass(frozen=True)
class Conversation:
    """
    Attributes:
        messages: Each has a `content`, which is text unless it is a tool's result. The arguments of calls are objects.
        answers: Which of the messages are learnt.
        inputs: What else the template gets, such as `tools`.
        is_pair: Whether it was given as one prompt and its response, which need no template.
        empty_as_text: Whether a message that only calls tools has an empty text, rather than none.
    """

    messages: list[Message]
    answers: list[int]
    inputs: dict[str, Any] = field(default_factory=dict)
    is_pair: bool = False
    empty_as_text: bool = False


def unused_fields(line: Line, used: Iterable[str], data: DataSection) -> list[str]:
    known = {*used, *data.ignore_fields}
    names = [name for name, value in line.fields.items() if name not in known and not _is_empty(value)]
    for name in names:
        if name.lower() in _MEDIA:
            raise line.error(
                f"{name!r} holds media, and a recipe trains on text alone. Remove the record, or train without the "
                f"field with data.ignore_fields=[{name}]."
            )
    return names


def read_conversation(line: Line, data: DataSection) -> tuple[Conversation, list[str]]:
    """A prompt with its response is a conversation too. Also returns the fields that have no part in it."""
    fields = _Fields(line, data)
    has_pair = data.prompt_field in line.fields or data.response_field in line.fields
    if has_pair := has_pair and _is_empty(line.fields.get(data.messages_field)):
        given = _pair(fields, data)
    else:
        fields.used.add(data.messages_field)
        given = _parsed(line.get(data.messages_field, "data.messages_field"))
    if not isinstance(given, list):
        raise _no_messages(given, line, data)
    read = [_message(message, line, data) for message in given]
    for text in filter(None, map(fields.text, _SYSTEM)):
        if not any(each["role"] == "system" and each["content"].strip() == text.strip() for each, _ in read):
            read.insert(0, ({"role": "system", "content": text}, False))
    answers = [turn for turn, (_, learnt) in enumerate(read) if learnt and turn > 0]
    if not answers:
        raise line.error(
            f"{data.messages_field!r} has no answer to learn: after the first message, none has the role 'assistant' "
            "and a weight other than 0."
        )
    tools = fields.objects("tools") + [{"type": "function", "function": each} for each in fields.objects("functions")]
    lists = {"tools": tools, "documents": fields.objects("documents")}
    inputs = _object(fields.take("chat_template_kwargs") or {}, "'chat_template_kwargs'", line)
    inputs = {name: value for name, value in (*inputs.items(), *lists.items()) if value not in (None, [])}
    is_pair, empty_as_text = has_pair and len(given) == 2, any(each.get("content") == "" for each in given)
    conversation = Conversation([message for message, _ in read], answers, inputs, is_pair, empty_as_text)
    return conversation, unused_fields(line, fields.used, data)


class _Fields:
    """The optional fields of a line. Each can be taken once."""

    def __init__(self, line: Line, data: DataSection) -> None:
        self.line, self.used = line, set(data.ignore_fields)

    def take(self, name: str) -> Any:
        value = None if name in self.used else self.line.fields.get(name)
        self.used.add(name)
        return None if _is_empty(value) else value

    def text(self, name: str) -> str:
        if not isinstance(value := self.take(name), str | None):
            raise self.line.error(
                f"{name!r} must be a string, but is {_shown(value)}. Correct it, or add data.ignore_fields=[{name}]."
            )
        return value or ""

    def objects(self, name: str) -> list[dict[str, Any]]:
        return _objects(self.take(name) or [], f"{name!r}, unless data.ignore_fields has it,", self.line)


def _pair(fields: _Fields, data: DataSection) -> list[Message]:
    line = fields.line
    prompt = line.text(data.prompt_field, "data.prompt_field")
    response = line.text(data.response_field, "data.response_field")
    fields.used |= {data.prompt_field, data.response_field}
    instruction, *more = map(fields.text, ("instruction", "input", "context"))
    # Some datasets have, beside these fields, a prompt that was made of them.
    if data.prompt_field in ("instruction", "input") or not all(part in prompt for part in (instruction, *more)):
        prompt = "\n\n".join(filter(None, (instruction, prompt, *more)))
    history = fields.take("history") or []
    if not (isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history)):
        raise line.error(
            f"'history' must be a list of [prompt, response], but is {_shown(history)}. Correct it, or add "
            "data.ignore_fields=[history]."
        )
    pairs = (zip(("user", "assistant"), pair, strict=True) for pair in (*history, (prompt, response)))
    return [{"role": role, "content": text} for pair in pairs for role, text in pair]


def _message(given: Any, line: Line, data: DataSection) -> tuple[Message, bool]:
    """Also returns whether it is learnt."""
    if not (isinstance(given, dict) and isinstance(given.get("role"), str)):
        raise _no_messages(given, line, data)
    # A table's export gives each message the keys of all the others.
    message = {key: value for key, value in given.items() if not _is_empty(value) and key not in data.ignore_fields}
    unused_fields(Line(line.where, message), (), data)
    role = given["role"].strip().lower()
    role = message["role"] = _ALIASES.get(role, role)
    if role not in _ROLES:
        raise line.error(unknown_name_message("role", given["role"], _ROLES))
    thoughts = [message.pop(key) for key in REASONING if key in message]
    thoughts = [each for place, each in enumerate(thoughts) if each not in thoughts[:place]]
    content, is_result = message.get("content", ""), role in _ROLES[4:]
    if is_result and not content and given.get("content", "") != "":
        content = json.dumps(given["content"])  # A template may take 0, null or [] for no result.
    if isinstance(content, list) and all(_is_part(part, is_result) for part in content):
        content = "".join(_part_text(part, thoughts, line) for part in content)
    calls = _objects(message.pop("tool_calls", []), "'tool_calls'", line)
    calls += [_object(message.pop("function_call"), "'function_call'", line)] if "function_call" in message else []
    if not all(isinstance(text, str) for text in (*thoughts, *([] if is_result else [content]))):
        raise _no_messages(given, line, data)
    if given.get("content") is None and not (calls or thoughts or content):
        raise _no_messages(given, line, data)
    message["content"] = content
    if thoughts:
        message |= dict.fromkeys(REASONING, "".join(thoughts))
    if calls:
        message["tool_calls"] = [_call(call, line) for call in calls]
    return message, _has_weight(message.pop("weight", 1), line) and role == "assistant"


def _is_part(value: Any, in_result: bool) -> bool:
    """A tool's result may be a list of things that have types of their own."""
    return isinstance(value, dict) and "type" in value and (not in_result or bool(_PARTS.fullmatch(str(value["type"]))))


def _part_text(part: dict[str, Any], thoughts: list[Any], line: Line) -> str:
    kind = part["type"]
    if kind in ("thinking", "reasoning"):
        thoughts.append(part.get(kind) or part.get("text"))
        return ""
    if kind not in ("text", "input_text", "output_text") or not isinstance(part.get("text"), str):
        raise line.error(f"A message has a part that is no text, {_shown(part)}, and a recipe trains on text alone.")
    return part["text"]


def _call(call: dict[str, Any], line: Line) -> dict[str, Any]:
    """In the layout that transformers documents."""
    nested = call.get("function") is not None
    function = _object(call["function"] if nested else call, "A tool call", line)
    if not isinstance(function.get("name"), str) or {k for k, v in function.items() if v} - _CALL_KEYS:
        raise line.error(f'A tool call must be {{"name": "...", "arguments": {{...}}}}, but is {_shown(function)}.')
    arguments = _object(function.get("arguments") or {}, "A tool call's arguments", line)
    named = {"id": call["id"]} if call.get("id") is not None else {}
    return named | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _has_weight(weight: Any, line: Line) -> bool:
    spelt = str(weight).strip().lower().removesuffix(".0")
    if spelt not in ("0", "false", "1", "true"):
        raise line.error(f"A message's weight must be 0 or 1, but is {_shown(weight)}.")
    return spelt in ("1", "true")


def _object(value: Any, what: str, line: Line) -> dict[str, Any]:
    if not isinstance(value := _parsed(value), dict):
        raise line.error(f"{what} must be a JSON object, or the text of one, but is {_shown(value)}.")
    return value


def _objects(value: Any, what: str, line: Line) -> list[dict[str, Any]]:
    if not isinstance(value := _parsed(value), list):
        raise line.error(f"{what} must be a list of objects, or its JSON text, but is {_shown(value)}.")
    return [_object(item, f"Each of {what}", line) for item in value]


def _parsed(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def _no_messages(found: Any, line: Line, data: DataSection) -> Exception:
    layout = '{"role": "...", "content": "..."}'
    return line.error(f"{data.messages_field!r} must be a list of {layout}, but has {_shown(found)}.")


def _is_empty(value: Any) -> bool:
    return value in (None, "", [], {})


def _shown(value: Any) -> str:
    return json.dumps(value)[:60]
