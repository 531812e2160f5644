"""What the fields of a record mean. Whatever has no meaning here is either named to the user or refused."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from speed_strategy.config import unknown_name_message
from speed_strategy.recipe.config.data import DataSection
from speed_strategy.recipe.data.chat.fields import SYSTEM, Fields, is_empty, parsed, unused_fields
from speed_strategy.recipe.data.json_records import Line, shown
from speed_strategy.recipe.errors import PreferenceData

Message = dict[str, Any]

# Templates differ in which of these they read, so a message has its reasoning under all.
REASONING = ("reasoning_content", "thinking", "reasoning")
# The last three are some templates' names for a tool's result.
_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython", "observation", "environment")
_ALIASES = {"function": "tool", "human": "user"} | dict.fromkeys(
    ("model", "gpt", "chatgpt", "bing", "bard"), "assistant"
)
_PARTS = re.compile(r"(input_|output_)?(text|thinking|reasoning|image|audio|video|file)(_url)?")
_MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""")
_NO = ("0", "false")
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
        is_one_text: Whether that pair was cut out of one text, which no template may change.
    """

    messages: list[Message]
    answers: list[int]
    inputs: dict[str, Any] = field(default_factory=dict)
    is_pair: bool = False
    empty_as_text: bool = False
    is_one_text: bool = False

    def is_blank(self) -> bool:
        """Whether it would teach a model only to say nothing, as an empty cell of a table does."""
        answers = (self.messages[turn] for turn in self.answers)
        return not any(each["content"].strip() or each.keys() & {"tool_calls", *REASONING} for each in answers)


def read_conversation(fields: Fields) -> Conversation:
    """A prompt with its response is a conversation too."""
    line, data = fields.line, fields.data
    messages, prompt, response = map(fields.find, ("messages_field", "prompt_field", "response_field"))
    has_pair = fields.has(prompt) and fields.has(response)
    if fields.holds_preference() and not (fields.has(response) or _ends_in_answer(fields, messages)):
        raise PreferenceData(
            f"{line.where}: This is preference data, with a 'chosen' and a 'rejected' answer. Train on it with the dpo "
            "recipe: speed run dpo."
        )
    if (fields.has(messages) and (messages == data.messages_field or not has_pair)) or not (prompt or response):
        name, given = fields.require("messages_field")
        if not isinstance(given := parsed(given), list):
            raise _no_messages(given, name, line)
        return conversations(fields, {name: given}, 0, is_pair=False)[0]
    if response == "completion" and "label" not in fields.used and str(line.fields.get("label")).lower() in _NO:
        raise line.error(
            "Its 'label' marks this completion as a bad one. "
            "Remove such records, or learn them too with data.ignore_fields=[label]."
        )
    before = read_prompt(fields, "prompt_field")
    name, value = fields.require("response_field")
    # Other answers may well be the text of a conversation.
    answer = value if isinstance(value, str) and name != "completion" else as_messages(value, name, line)
    given, start = whole_conversation(before, answer)
    is_pair = len(given) == 2 and isinstance(answer, str)
    return conversations(fields, {name: given}, 0 if fields.has("history") else start, is_pair)[0]


def _ends_in_answer(fields: Fields, name: str | None) -> bool:
    given = parsed(fields.line.fields[name]) if name else None
    return isinstance(given, list) and bool(given) and _role(given[-1]) == "assistant"


def conversations(fields: Fields, lists: dict[str, list[Any]], start: int, is_pair: bool) -> list[Conversation]:
    """One for each field's messages, with all else that the record gives. No answer before `start` is learnt."""
    line, found = fields.line, []
    systems = list(filter(None, map(fields.text, SYSTEM)))
    tools, functions, documents = (
        _objects(fields.take(name) or [], f"{name!r}, unless data.ignore_fields has it,", line)
        for name in ("tools", "functions", "documents")
    )
    more = {"tools": tools + [{"type": "function", "function": each} for each in functions], "documents": documents}
    inputs = _object(fields.take("chat_template_kwargs") or {}, "'chat_template_kwargs'", line)
    inputs = {name: value for name, value in (*inputs.items(), *more.items()) if value not in (None, [])}
    for name, given in lists.items():
        read = [_message(_from_sharegpt(message), name, line, fields.data) for message in given]
        for text in systems:
            if not any(each["role"] == "system" and each["content"].strip() == text.strip() for each, _ in read):
                read.insert(0, ({"role": "system", "content": text}, False))
        first = max(start + len(read) - len(given), 1)
        answers = [turn for turn, (_, learnt) in enumerate(read) if learnt and turn >= first]
        if not answers:
            raise line.error(
                f"{name!r} has no answer to learn: after the {'prompt' if start else 'first message'}, none has the "
                "role 'assistant' and a weight other than 0."
            )
        empty_as_text = any(each.get("content") == "" for each in given)
        found.append(Conversation([message for message, _ in read], answers, inputs, is_pair, empty_as_text))
    return found


def read_prompt(fields: Fields, key: str) -> str | list[Any]:
    """Text if it is one user's message, and was given as text."""
    name, value = fields.require(key)
    if not isinstance(prompt := as_messages(value, name, fields.line), str):
        return prompt
    if name == "input" != fields.data.prompt_field and not prompt:
        raise fields.line.error(
            f"It has no 'instruction', and its 'input' is empty. Set data.prompt_field to one of {fields.line.names()}."
        )
    instruction, *more = map(fields.text, ("instruction", "input", "context"))
    # Some datasets have, beside these fields, a prompt that was made of them.
    if name in ("instruction", "input") or not all(part in prompt for part in (instruction, *more)):
        prompt = "\n\n".join(filter(None, (instruction, prompt, *more)))
    history = parsed(fields.take("history")) or []
    if not (isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history)):
        raise fields.line.error(
            f"'history' must be a list of [prompt, response], but is {shown(history)}. Correct it, or add "
            "data.ignore_fields=[history]."
        )
    texts = enumerate([*(text for pair in history for text in pair), prompt])
    return [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in texts] if history else prompt


def as_messages(value: Any, name: str, line: Line) -> str | list[Any]:
    """A field that holds either text or messages. A table's cell has the messages as JSON."""
    if isinstance(value, str) and _MESSAGES_AS_TEXT.match(value) and isinstance(value := parsed(value), str):
        raise line.error(f"{name!r} has messages that aren't valid JSON, {shown(value)}. Write them with json.dumps.")
    if isinstance(value, str):
        return value
    messages = value if isinstance(value, list) else [value]
    if not (messages and all(map(_role, messages))):
        raise line.error(f"{name!r} must be a string or a list of messages, but is {shown(value)}.")
    return messages


def whole_conversation(prompt: str | list[Any], answer: str | list[Any]) -> tuple[list[Any], int]:
    """Also returns where the answer starts, or 0 if it came with the prompt in it."""
    before = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    after = [{"role": "assistant", "content": answer}] if isinstance(answer, str) else answer
    if before and after[: len(before)] == before:
        return after, len(before)
    if any(_role(each) == "user" for each in before) and _role(after[0]) in ("system", "developer", "user"):
        return after, 0
    return before + after, len(before)


def _role(given: Any) -> str | None:
    role = given.get("role") or given.get("from") if isinstance(given, dict) else None
    return _ALIASES.get(role := role.strip().lower(), role) if isinstance(role, str) else None


def _from_sharegpt(given: Any) -> Any:
    if not (role := _role(given)) or given.get("role"):
        return given
    message = {key: value for key, value in given.items() if key not in ("from", "value", "role")}
    if role == "function_call":
        calls = parsed(given.get("value"))
        return message | {"role": "assistant", "tool_calls": calls if isinstance(calls, list) else [calls]}
    role = "tool" if role in ("observation", "function_response") else role
    return message | {"role": role, "content": given.get("value", given.get("content"))}


def _message(given: Any, name: str, line: Line, data: DataSection) -> tuple[Message, bool]:
    """Also returns whether it is learnt."""
    if not (role := _role(given)):
        raise _no_messages(given, name, line)
    # A table's export gives each message the keys of all the others.
    message = {key: value for key, value in given.items() if not is_empty(value) and key not in data.ignore_fields}
    unused_fields(Line(line.where, message), (), data)
    message["role"] = role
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
        raise _no_messages(given, name, line)
    if given.get("content") is None and not (calls or thoughts or content):
        raise _no_messages(given, name, line)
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
        raise line.error(f"A message has a part that is no text, {shown(part)}, and a recipe trains on text alone.")
    return part["text"]


def _call(call: dict[str, Any], line: Line) -> dict[str, Any]:
    """In the layout that transformers documents."""
    nested = call.get("function") is not None
    function = _object(call["function"] if nested else call, "A tool call", line)
    if not isinstance(function.get("name"), str) or {k for k, v in function.items() if v} - _CALL_KEYS:
        raise line.error(f'A tool call must be {{"name": "...", "arguments": {{...}}}}, but is {shown(function)}.')
    arguments = _object(function.get("arguments") or {}, "A tool call's arguments", line)
    named = {"id": call["id"]} if call.get("id") is not None else {}
    return named | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _has_weight(weight: Any, line: Line) -> bool:
    spelt = str(weight).strip().lower().removesuffix(".0")
    if spelt not in (*_NO, "1", "true"):
        raise line.error(f"A message's weight must be 0 or 1, but is {shown(weight)}.")
    return spelt in ("1", "true")


def _object(value: Any, what: str, line: Line) -> dict[str, Any]:
    if not isinstance(value := parsed(value), dict):
        raise line.error(f"{what} must be a JSON object, or the text of one, but is {shown(value)}.")
    return value


def _objects(value: Any, what: str, line: Line) -> list[dict[str, Any]]:
    if not isinstance(value := parsed(value), list):
        raise line.error(f"{what} must be a list of objects, or its JSON text, but is {shown(value)}.")
    return [_object(item, f"Each of {what}", line) for item in value]


def _no_messages(found: Any, name: str, line: Line) -> Exception:
    return line.error(f"""{name!r} must be a list of {{"role": "...", "content": "..."}}, but has {shown(found)}.""")
