"""Divides what a chat template writes into the prompt that inference gives a model, and the answer that follows."""

import json
import math
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from jinja2 import TemplateError

from speed_strategy.recipe.data.chat.records import REASONING, Conversation, Message
from speed_strategy.recipe.data.tokenizer import Tokenizer

# One Jinja text, or several by name.
Template = str | dict[str, str]

# These stand for a message's text, to show where the template puts it. No filter changes digits.
_QUESTION, _SLOT, _THOUGHT = "703915826400193", "703915826400284", "703915826400375"
_THINKING = re.compile(r"\s*<think>(.*?)</think>\s*(.*)", re.DOTALL)


class Mismatch(Exception):
    """The template can't write this conversation as it is. `written` ranks how near it came."""

    def __init__(self, message: str, written: float = 0) -> None:
        super().__init__(message)
        self.written = written


class Turn(NamedTuple):
    prompt: str
    answer: str


class MessageLayout(NamedTuple):
    """How messages are given to a template. Most take the default, and some only one of the others."""

    text_in_parts: bool = False
    arguments_as_text: bool = False
    results_as_text: bool = False
    empty_as_text: bool = False
    reasoning_in_text: bool = False

    def of(self, message: Message) -> Message:
        content, calls = message["content"], message.get("tool_calls")
        if self.results_as_text and not isinstance(content, str):
            content = _json(content)
        if calls and not (content or self.empty_as_text):
            content = None
        if self.text_in_parts and isinstance(content, str):
            content = [{"type": "text", "text": content}]
        if self.arguments_as_text and calls:
            functions = (call["function"] | {"arguments": _json(call["function"]["arguments"])} for call in calls)
            message = message | {"tool_calls": [c | {"function": f} for c, f in zip(calls, functions, strict=True)]}
        return message | {"content": content}


@dataclass(frozen=True)
class Writer:
    """A template, with all that it gets beside the messages."""

    template: Template
    tokenizer: Tokenizer
    layout: MessageLayout
    inputs: dict[str, Any]

    def render(self, messages: list[Message], opens_answer: bool = False) -> str:
        template = self.template
        if isinstance(template, dict):
            name = "tool_use" if "tools" in self.inputs and "tool_use" in template else "default"
            if name not in template:
                raise Mismatch(f"has no default among the tokenizer's {', '.join(template)}")
            template = template[name]
        return self.tokenizer.render(list(map(self.layout.of, messages)), template, opens_answer, self.inputs)

    def turns(self, conversation: Conversation, closing: "Closing") -> list[Turn]:
        turns, messages = [], conversation.messages
        if self.layout.reasoning_in_text and "think>" in str(self.template):
            messages = list(map(_with_reasoning_in_text, messages))
        for turn in conversation.answers:
            before, answer = messages[:turn], messages[turn]
            prompt = self.render(before, opens_answer=True)
            text = self._answer(prompt, before, answer)
            blocks = text.count("</think>") + prompt.rstrip().endswith("</think>")
            if blocks > answer["content"].count("</think>") and (parts := _THINKING.match(answer["content"])):
                # The template has put an empty block before the one in the text.
                thought = answer.get(REASONING[0], "") + parts[1].strip()
                text = self._answer(prompt, before, answer | {"content": parts[2]} | dict.fromkeys(REASONING, thought))
                if not _holds(text, thought):
                    raise _no_place(prompt, turn)
            text = text.removesuffix(closing.surplus)
            if closing.is_left_to_next_turn:
                text += self.next_turn_s_token(before, answer, text)
            turns.append(Turn(prompt, text))
        return turns

    def _answer(self, prompt: str, before: list[Message], answer: Message) -> str:
        full = self.render([*before, answer])
        if full.startswith(prompt) and _holds(full[len(prompt) :], answer["content"]):
            return full[len(prompt) :]
        return self._answer_apart(before, answer)

    def _answer_apart(self, before: list[Message], answer: Message) -> str:
        """For a template that writes the prompt differently once it has an answer, or leaves some of the answer out."""
        before = [*before[:-1], before[-1] | {"content": _QUESTION}]

        def after_question(*last: Message) -> str:
            _, found, text = self.render([*before, *last], opens_answer=not last).rpartition(_QUESTION)
            if not found:
                raise Mismatch(f"leaves out the text of message {len(before)}")
            return text

        opening, written = after_question(), after_question(answer)
        if not _holds(written, answer["content"]):
            # It treats the answer as it does earlier ones, whose reasoning it cuts off.
            written = after_question(answer | {"content": _SLOT}).replace(_SLOT, answer["content"])
        if (text := _after(opening, written)) is not None:
            return text
        header = after_question({"role": "assistant", "content": _SLOT}).partition(_SLOT)[0]
        if answer.get(REASONING[0]) or not written.startswith(header):
            raise _no_place(opening, len(before))
        # The prompt opens a block that this answer lacks. Where the template can write one, that is how it is closed.
        with_block = after_question(answer | dict.fromkeys(REASONING, _SLOT))
        if _SLOT in with_block and (text := _after(opening, with_block.replace(_SLOT, ""))) is not None:
            return text
        return written.removeprefix(header)

    def next_turn_s_token(self, before: list[Message], answer: Message, text: str) -> str:
        """The special token that starts the message after `answer`, if there is one. The answer ends with `text`."""
        following = {"role": "tool" if "tool_calls" in answer else "user", "content": _QUESTION}
        with suppress(TemplateError, ValueError):
            earlier = self.render([*before, answer, following]).rpartition(_QUESTION)[0]
            between = earlier.rpartition(text.strip()[-8:])[2].lstrip()
            for token in filter(self.tokenizer.is_special, self.tokenizer.encode_exactly([between])[0][:1]):
                return self.tokenizer.added[token]
        return ""


class Closing:
    """How a template ends an answer."""

    def __init__(self, writer: Writer) -> None:
        self._writer, tokenizer = writer, writer.tokenizer
        self._messages = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": _SLOT}]
        full = writer.render(self._messages)
        self._text, self.surplus = full.partition(_SLOT)[2], ""
        # Some templates open another answer whether or not they are asked to.
        if len(tokens := self._special(self._text)) > 1 and full == writer.render(self._messages, opens_answer=True):
            rest = self._text.partition(tokenizer.added[tokens[0]])[2].lstrip()
            self.surplus = rest if writer.render(self._messages[:1], opens_answer=True).endswith(rest) else ""
        self.is_left_to_next_turn = not self._text.strip()

    @cached_property
    def token(self) -> int | None:
        """The first special token after an answer, unless it also comes after the answer's reasoning."""
        writer, (question, answer) = self._writer, self._messages
        text = writer.next_turn_s_token([question], answer, _SLOT) if self.is_left_to_next_turn else self._text
        thoughtful = writer.render([question, answer | dict.fromkeys(REASONING, _THOUGHT)])
        within = self._special(thoughtful.partition(_THOUGHT)[2].partition(_SLOT)[0])
        return next((token for token in self._special(text) if token not in within), None)

    def _special(self, text: str) -> list[int]:
        tokenizer = self._writer.tokenizer
        return list(filter(tokenizer.is_special, tokenizer.encode_exactly([text])[0]))


def _no_place(prompt: str, turn: int) -> Mismatch:
    end = re.split(r"\d{13}", prompt[-40:])[-1]  # Without what stands for the question.
    return Mismatch(
        f"ends the prompt with {end!r}, which leaves no place for the reasoning of message {turn + 1}. If it "
        'has a switch for that, set it in the record, as in "chat_template_kwargs": {"enable_thinking": true}',
        written=math.inf,
    )


def _with_reasoning_in_text(message: Message) -> Message:
    if REASONING[0] not in message:
        return message
    content = f"<think>\n{message[REASONING[0]]}\n</think>\n\n{message['content']}"
    return {key: value for key, value in message.items() if key not in REASONING} | {"content": content}


def _holds(text: str, content: str) -> bool:
    """Whether all of `content` is there, in order, however it is spaced or quoted."""
    if content.strip() in text:
        return True
    place = 0
    for piece in re.findall(r"\w+|\S", content):
        if (place := text.find(piece, place)) < 0:
            return False
        place += len(piece)
    return True


def _after(opening: str, text: str) -> str | None:
    """The rest of `text`, if apart from white space it starts with `opening`."""
    if text.startswith(opening):
        return text.removeprefix(opening)
    pattern = "".join(rf"\s*{re.escape(char)}" for char in "".join(opening.split())) + r"\n*" * opening.endswith("\n")
    return text[found.end() :] if (found := re.match(pattern, text)) else None


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
