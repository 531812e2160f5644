"""Finds the layout in which a template writes all of a conversation, by giving it one that has a mark for each text."""

import itertools
import json
import re
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from speed_strategy.recipe.data.chat.records import REASONING, Conversation, Message
from speed_strategy.recipe.data.chat.template import Closing, MessageLayout, Mismatch, Template, Turn, Writer
from speed_strategy.recipe.data.tokenizer import Tokenizer

_LAYOUTS = sorted(
    (MessageLayout(*flags) for flags in itertools.product((False, True), repeat=len(MessageLayout._fields))), key=sum
)
_MARK = re.compile(r"5820947\d{6}")
_MEANINGFUL = {"role", "content", "tool_calls", "tool_call_id", *REASONING}
_PLAIN = Conversation([{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "So."}], [1])


class _Fit(NamedTuple):
    layout: MessageLayout
    closing: Closing
    unused: list[str]


class CheckedTemplate:
    def __init__(self, template: Template, tokenizer: Tokenizer) -> None:
        self._template, self._tokenizer = template, tokenizer
        # Most conversations of a file differ only in their texts.
        self._fit = lru_cache(maxsize=1024)(self._find_fit)

    def turns(self, conversation: Conversation) -> tuple[list[Turn], list[str]]:
        """Also returns the messages' keys that make no difference."""
        fit = self._fit(_Marks(conversation).outline)
        return self._writer(fit.layout, conversation).turns(conversation, fit.closing), fit.unused

    def prompt(self, text: str) -> str:
        writer = self._writer(self._fit(_Marks(_PLAIN).outline).layout, _PLAIN)
        return writer.render([{"role": "user", "content": text}], opens_answer=True)

    def has_written(self, conversation: Conversation) -> bool:
        """Whether its prompt is text that went through the template before it was saved."""
        prompt = conversation.messages[0]["content"]
        return conversation.is_pair and self._opening is not None and prompt.rstrip().endswith(self._opening)

    @cached_property
    def _opening(self) -> str | None:
        """What follows a user's text. None if that has no special token, since a user might then write it too."""
        try:
            text = self.prompt("5820947").rpartition("5820947")[2].strip()
        except Exception:  # The template may need more than a question.
            return None
        return text if any(map(self._tokenizer.is_special, self._tokenizer.encode_exactly([text])[0])) else None

    def end_of_turn(self) -> int | None:
        return self._fit(_Marks(_PLAIN).outline).closing.token

    def _writer(self, layout: MessageLayout, conversation: Conversation) -> Writer:
        return Writer(self._template, self._tokenizer, layout, conversation.inputs)

    def _find_fit(self, outline: str) -> _Fit:
        marks, errors = _Marks(Conversation(**json.loads(outline))), []
        # The record's own way comes first.
        for layout in sorted(_LAYOUTS, key=lambda each: each.empty_as_text < marks.conversation.empty_as_text):
            writer = self._writer(layout, marks.conversation)
            try:
                closing = Closing(writer)
                turns = writer.turns(marks.conversation, closing)
                _require_no_python(marks.conversation, turns, layout)
                marks.require_all(turns)
            except Exception as error:  # A template may raise anything.
                errors.append(error)
            else:
                return _Fit(layout, closing, _unused_keys(marks.conversation, writer, closing, turns))
        nearest = max(errors, key=lambda error: getattr(error, "written", 0))
        if isinstance(nearest, Mismatch) or not (unusual := _unusual_parts(marks.conversation)):
            raise nearest
        raise Mismatch(f"fails on a conversation with {' and '.join(unusual)} ({nearest})") from nearest


class _Marks:
    """A conversation with a mark in place of each text, and where each mark must show."""

    def __init__(self, given: Conversation) -> None:
        self._places: dict[str, tuple[str, int]] = {}
        inputs = dict(given.inputs)
        if "tools" in inputs:
            inputs["tools"] = [self._tool(tool, number) for number, tool in enumerate(inputs["tools"], 1)]
        if "documents" in inputs:
            inputs["documents"] = [self._document(each, number) for number, each in enumerate(inputs["documents"], 1)]
        messages = [self._message(each, turn) for turn, each in enumerate(given.messages[: given.answers[-1] + 1])]
        self.conversation = Conversation(messages, given.answers, inputs, empty_as_text=given.empty_as_text)
        self.outline = json.dumps(vars(self.conversation))

    def _new(self, what: str, turn: int = -1) -> str:
        mark = f"5820947{len(self._places):06}"
        self._places[mark] = what, turn
        return mark

    def _tool(self, tool: dict[str, Any], number: int) -> dict[str, Any]:
        if isinstance(tool.get("function"), dict):
            return tool | {"function": self._tool(tool["function"], number)}
        keys = filter(tool.get, ("name", "description"))
        return tool | {key: self._new(f"the definition of tool {number}") for key in keys}

    def _document(self, document: dict[str, Any], number: int) -> dict[str, Any]:
        longest = max(document, key=lambda key: len(str(document[key])), default="text")
        return document | {"text" if "text" in document else longest: self._new(f"document {number}")}

    def _message(self, message: Message, turn: int) -> Message:
        name, content = f"message {turn + 1} ({message['role']})", message["content"]
        marked = dict(message)
        if content != "":
            mark = self._new(f"the text of {name}", turn)
            result = [{"result": mark}] if isinstance(content, list) else {"result": mark}
            marked["content"] = mark if isinstance(content, str) else result
        if REASONING[0] in message:
            marked |= dict.fromkeys(REASONING, self._new(f"the reasoning of {name}", turn))
        if "tool_calls" in message:
            marked["tool_calls"] = [self._call(call, name, turn) for call in message["tool_calls"]]
        return marked

    def _call(self, call: dict[str, Any], name: str, turn: int) -> dict[str, Any]:
        mark = self._new(f"a tool call in {name}", turn)
        arguments = {key: self._new(f"the argument {key!r} in {name}", turn) for key in call["function"]["arguments"]}
        return call | {"function": {"name": mark, "arguments": arguments}}

    def require_all(self, turns: list[Turn]) -> None:
        answers = dict(zip(self.conversation.answers, (set(_MARK.findall(turn.answer)) for turn in turns), strict=True))
        prompted = {mark for turn in turns for mark in _MARK.findall(turn.prompt)}
        written = len(prompted.union(*answers.values()))
        for mark, (what, turn) in self._places.items():
            if any(mark in learnt for other, learnt in answers.items() if other != turn):
                raise Mismatch(f"writes {what} as part of an answer", written)
            # A prompt rightly goes without the reasoning of earlier turns.
            if mark not in answers.get(turn, prompted) and (turn in answers or not what.startswith("the reasoning")):
                raise Mismatch(f"leaves out {what}", written)


def _require_no_python(conversation: Conversation, turns: list[Turn], layout: MessageLayout) -> None:
    """A template prints a value of a type that it doesn't expect as Python would, or quotes it a second time."""
    text, answers = "".join(map("".join, turns)), "".join(turn.answer for turn in turns)
    calls = [call["function"] for message in conversation.messages for call in message.get("tool_calls", ())]
    for arguments in filter(None, (call["arguments"] for call in calls)):
        if repr(arguments) in text or json.dumps(json.dumps(arguments)) in text:
            raise Mismatch("garbles the arguments of a tool call")
    if (layout.text_in_parts and "'type': 'text'" in text) or (
        calls and not layout.empty_as_text and "None" in answers
    ):
        raise Mismatch("garbles the text of a message")


def _unusual_parts(conversation: Conversation) -> list[str]:
    messages = conversation.messages
    roles = dict.fromkeys(each["role"] for each in messages if each["role"] not in ("user", "assistant"))
    calls = ["tool calls"] * any("tool_calls" in each for each in messages)
    return [*conversation.inputs, *calls, *(f"a {role} message" for role in roles)]


def _unused_keys(conversation: Conversation, writer: Writer, closing: Closing, turns: list[Turn]) -> list[str]:
    unused = []
    # A result's name only says which call it belongs to.
    keys = (key for each in conversation.messages for key in each if (each["role"], key) != ("tool", "name"))
    for key in sorted(set(keys) - _MEANINGFUL):
        others = [{name: value for name, value in each.items() if name != key} for each in conversation.messages]
        try:
            unused += [key] * (writer.turns(replace(conversation, messages=others), closing) == turns)
        except Exception:  # Then the template needs the key.
            continue
    return unused
