"""Conversations, and prompts with responses, to token ids of which only the answers are targets."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from speed_strategy.recipe.config.builtin import CHATML, NO_TEMPLATE
from speed_strategy.recipe.config.data import DataSection
from speed_strategy.recipe.data.cache import Omissions
from speed_strategy.recipe.data.chat.fields import SIDES, Fields
from speed_strategy.recipe.data.chat.preferences import read_preference, shared_length
from speed_strategy.recipe.data.chat.records import Conversation, read_conversation
from speed_strategy.recipe.data.chat.template import Mismatch, Template, Turn
from speed_strategy.recipe.data.chat.template_check import CheckedTemplate
from speed_strategy.recipe.data.documents import holds_records, read_records
from speed_strategy.recipe.data.json_records import Line
from speed_strategy.recipe.data.tokenizer import Encoded, Tokenizer
from speed_strategy.recipe.errors import RecipeError, blame
from speed_strategy.recipe.text import read_text

# The characters before a place that are taken to decide how the text after it is tokenised.
_CONTEXT = 256
_REMEDY = (
    f"Change the record, list a field in data.ignore_fields, or set data.chat_template to another, such as {CHATML}."
)


def holds_dialogues(data: DataSection, path: Path, key: str, may_be_text: bool) -> bool:
    """By the file's first record. Under data.format=chat, a file without records is text only if it `may_be_text`."""
    if data.format == "text":
        return False
    if not holds_records(path) or (line := next(read_records(path, key), None)) is None:
        return data.format == "chat" and not may_be_text
    return Fields(line, data).holds_dialogue()


def chat_template(name: str | None, tokenizer: Tokenizer) -> Template | None:
    """The Jinja text that data.chat_template stands for."""
    if name is None:
        return tokenizer.chat_template
    if name == NO_TEMPLATE:
        return None
    if name != CHATML:
        return read_text(Path(name), "data.chat_template")
    # A model that has always seen a start token does poorly without one.
    has_start = [tokenizer.encode("a")] != tokenizer.encode_exactly(["a"])
    return "{{ bos_token }}" * has_start + read_text(Path(__file__).with_name("chatml.jinja"), CHATML)


def encode_prompt(text: str, template: Template | None, tokenizer: Tokenizer) -> list[int]:
    """The ids after which a model that was trained with `template` answers `text`."""
    if template is not None:
        text = CheckedTemplate(template, tokenizer).prompt(text)
    return _prompt_ids(text, tokenizer, adds_start=template is None)


def encode_dialogues(
    files: Sequence[Path],
    data: DataSection,
    template: Template | None,
    tokenizer: Tokenizer,
    key: str,
    omissions: Omissions,
    pairs: bool,
) -> Iterator[Encoded]:
    """With `pairs`, each record gives exactly two examples: the chosen one, then the rejected one."""
    checked = None if template is None else CheckedTemplate(template, tokenizer)
    for path in files:
        if not holds_records(path):
            raise RecipeError(
                f"{key} has chats or responses, which come as records, but {path} is no JSON, CSV, Parquet or Arrow "
                "file. Leave it out, give it a weight to mix it in as text, or set data.format=text."
            )
        for line in read_records(path, key):
            fields = Fields(line, data)
            conversations = _conversations(fields, pairs)
            omissions.add_fields(fields.unused())
            if conversations[0].is_blank():
                omissions.blank += 1
                continue
            with blame(f"{line.where}: cannot make text of this line", _REMEDY):
                if pairs and conversations[0].is_one_text:
                    yield from _parting(line, conversations, tokenizer)
                    continue
                for conversation in conversations:
                    is_written = checked is not None and checked.has_written(conversation)
                    own = None if is_written or conversation.is_one_text else checked
                    turns, keys = _turns(line, conversation, own, tokenizer)
                    examples = list(_examples(turns, tokenizer, adds_start=own is None and not is_written))
                    if pairs and len(examples) > 1:
                        raise line.error(
                            "Several answers follow the prompt, and the chat template rewrites the earlier ones, so "
                            f"they make no one sequence. {_REMEDY}"
                        )
                    yield from (replace(example, is_sequel=place > 0) for place, example in enumerate(examples))
                    unread = (name for name in conversation.inputs if name not in str(template))
                    omissions.add_fields(f"chat_template_kwargs.{name}" for name in unread)
                    omissions.add_fields(f"{data.messages_field}.{name}" for name in keys)
                    omissions.trailing += len(conversation.messages) - 1 - conversation.answers[-1]


def _conversations(fields: Fields, pairs: bool) -> list[Conversation]:
    if pairs:
        return read_preference(fields)
    if (side := fields.data.response_field) in SIDES and fields.holds_preference():
        return [read_preference(fields)[SIDES.index(side)]]
    return [read_conversation(fields)]


def _parting(line: Line, sides: list[Conversation], tokenizer: Tokenizer) -> Iterator[Encoded]:
    """Two texts may part in the middle of a word, so their prompt is the tokens that they share."""
    texts = [line.require_characters("".join(each["content"] for each in side.messages)) for side in sides]
    rows = [[*ids, tokenizer.end_id] for ids in tokenizer.encode_all(texts)]
    shared = shared_length(*rows)
    return (Encoded(np.array(ids, np.int32), np.arange(len(ids)) >= shared) for ids in rows)


def _turns(
    line: Line, conversation: Conversation, template: CheckedTemplate | None, tokenizer: Tokenizer
) -> tuple[list[Turn], list[str]]:
    everything = line.require_characters(json.dumps(vars(conversation), ensure_ascii=False))
    if template is None:
        *before, answer = conversation.messages
        if not conversation.is_pair or conversation.inputs:
            raise line.error(
                f"A conversation needs a chat template. Set data.chat_template to {CHATML} or a Jinja file."
            )
        return [Turn("\n\n".join(message["content"] for message in before), answer["content"])], []
    for token in tokenizer.escaped_in_chats:
        if token in everything:
            raise line.error(f"A message has {token}, which this tokenizer would escape in use. Remove it.")
    try:
        return template.turns(conversation)
    except Mismatch as error:
        raise line.error(f"The chat template {error}. {_REMEDY}") from error


def _examples(turns: list[Turn], tokenizer: Tokenizer, adds_start: bool) -> Iterator[Encoded]:
    """Each answer follows the very tokens that its prompt has in use. Turns share an example while that holds."""
    text = ""
    ids: list[int] = []
    targets: list[bool] = []
    learnt: list[int] = []
    for prompt, answer in turns:
        more = _following(text, prompt[len(text) :], tokenizer) if text and prompt.startswith(text) else None
        if more is None:
            if ids:
                yield _ended(ids, targets, learnt, tokenizer)
            ids, targets, more = [], [], _prompt_ids(prompt, tokenizer, adds_start)
        following = _following(prompt, answer, tokenizer)
        # Where they can't be tokenised together, a token would be part prompt and part answer.
        text, learnt = ("", _apart(answer, tokenizer)) if following is None else (prompt + answer, following)
        ids += more + learnt
        targets += [False] * len(more) + [True] * len(learnt)
    yield _ended(ids, targets, learnt, tokenizer)


def _prompt_ids(prompt: str, tokenizer: Tokenizer, adds_start: bool) -> list[int]:
    """A template writes the start token itself. A text without a prompt follows the end of another."""
    return (tokenizer.encode(prompt) if adds_start else tokenizer.encode_exactly([prompt])[0]) or [tokenizer.end_id]


def _following(before: str, text: str, tokenizer: Tokenizer) -> list[int] | None:
    """The ids that `text` adds to those of `before`. None if it changes them."""
    alone, together = tokenizer.encode_exactly([before[-_CONTEXT:], before[-_CONTEXT:] + text])
    return together[len(alone) :] if together[: len(alone)] == alone else None


def _apart(text: str, tokenizer: Tokenizer) -> list[int]:
    """Some tokenizers put a space before a text, so it is tokenised after something that it doesn't join."""
    found = (_following(before, text, tokenizer) for before in ("\n", "0", ".", ""))
    return next(ids for ids in found if ids is not None)


def _ended(ids: list[int], targets: list[bool], last_answer: list[int], tokenizer: Tokenizer) -> Encoded:
    # Without an end token the model would never learn to stop.
    end = [] if tokenizer.end_id in last_answer else [tokenizer.end_id]
    return Encoded(np.array(ids + end, np.int32), np.array(targets + [True] * len(end)))
