"""A record with a chosen and a rejected answer, as two conversations with one prompt."""

from collections.abc import Sequence
from typing import Any

from speed_strategy.recipe.data.chat.fields import SIDES, SYSTEM, Fields
from speed_strategy.recipe.data.chat.records import (
    Conversation,
    as_messages,
    conversations,
    read_prompt,
    whole_conversation,
)


def read_preference(fields: Fields) -> list[Conversation]:
    """The chosen one, then the rejected one. Only what follows their prompt is learnt."""
    line = fields.line
    if not fields.holds_preference():
        raise line.error(
            f"objective.name=dpo needs a 'chosen' and a 'rejected' answer, and this record has {line.names()}. "
            "For data with one answer, use the finetune or lora recipe."
        )
    fields.used.update(SIDES)
    sides = [as_messages(line.fields[name], name, line) for name in SIDES]
    key = next((key for key in ("prompt_field", "messages_field") if fields.has(fields.find(key))), None)
    if key is None and fields.data.prompt_field != "prompt":
        key = "prompt_field"
    if key is None and isinstance(sides[0], str) and isinstance(sides[1], str):
        return _continuations(fields, sides[0], sides[1])
    prompt = read_prompt(fields, key) if key else []
    chosen, rejected = (whole_conversation(prompt, side)[0] for side in sides)
    start = min(shared_length(chosen, rejected), len(chosen) - 1, len(rejected) - 1)
    if start < 1:
        raise _no_prompt(fields)
    is_pair = start == 1 and all(isinstance(side, str) for side in sides)
    return conversations(fields, dict(zip(SIDES, (chosen, rejected), strict=True)), start, is_pair)


def shared_length(one: Sequence[Any], other: Sequence[Any]) -> int:
    differences = (place for place, pair in enumerate(zip(one, other, strict=False)) if pair[0] != pair[1])
    return next(differences, min(len(one), len(other)))


def _continuations(fields: Fields, *texts: str) -> list[Conversation]:
    """What two texts share may end in the middle of a sentence, so it is no message for a template."""
    if not (shared := texts[0][: shared_length(*texts)].rstrip(" ")):
        raise _no_prompt(fields)
    prompt = {"role": "user", "content": "\n\n".join([*filter(None, map(fields.text, SYSTEM)), shared])}
    answers = ({"role": "assistant", "content": text[len(shared) :]} for text in texts)
    return [Conversation([prompt, answer], [1], is_pair=True, is_one_text=True) for answer in answers]


def _no_prompt(fields: Fields) -> Exception:
    return fields.line.error(
        "'chosen' and 'rejected' have no prompt: they start differently, and no 'prompt' comes with them. "
        f"If another field holds it, set data.prompt_field. The record has {fields.line.names()}."
    )
