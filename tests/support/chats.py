"""Chat templates with the habits of real ones, and a view of what a recipe learns."""

import itertools
from pathlib import Path

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from speed_strategy.recipe.config.load import load_recipe
from speed_strategy.recipe.data.tokenizer import load_tokenizer
from support.recipes import sequences_of, with_lines

CHATML = "data.chat_template=builtin:chatml"
MARKS = ["<s>", "</s>", "<u>", "<a>", "<t>", "<e>"]
_EACH, _END = "{% for m in messages %}", "{% endfor %}"
TEMPLATES = {
    "plain": "{{ bos_token }}" + _EACH + "<{{ m.role[0] }}>{{ m.content }}<e>\n" + _END
    + "{{ '<a>' if add_generation_prompt }}",
    # Mistral's.
    "system while last": "{{ bos_token }}" + _EACH + "{% if m.role == 'user' %}[INST]"
    "{{ messages[0].content ~ '\n\n' if loop.last and messages[0].role == 'system' }}{{ m.content }}[/INST]"
    "{% elif m.role == 'assistant' %}{{ m.content }}</s>{% endif %}" + _END,
    # DeepSeek-R1's: the prompt opens a block, and every answer loses its own.
    "opens a block": _EACH + "<{{ m.role[0] }}>{{ m.content.split('</think>')[-1] if m.role == 'assistant' "
    "else m.content }}{{ eos_token if m.role == 'assistant' }}" + _END
    + "{{ '<a><think>\n' if add_generation_prompt }}",
    # GLM's: an answer without reasoning only closes the block, and nothing but the next turn ends it.
    "no end": _EACH + "<{{ m.role[0] }}>{% if m.role == 'assistant' %}"
    "{{ '<think>' ~ m.reasoning_content if loop.last and m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}" + _END
    + "{{ '<a><think>' if add_generation_prompt }}",
    # Qwen's: the last answer has a block, and a switch says whether the prompt closes it.
    "switch": _EACH + "<{{ m.role[0] }}>{{ '<think>\n' ~ m.reasoning_content ~ '\n</think>\n' "
    "if loop.last and m.role == 'assistant' }}{{ m.content | trim }}<e>" + _END
    + "{% if add_generation_prompt %}{{ '<a><think>\n' }}{{ '\n</think>\n' if not enable_thinking }}{% endif %}",
    # Some of Llama's open an answer unasked.
    "always opens": _EACH + "<{{ m.role[0] }}>{{ m.content }}<e>" + _END + "<a>",
    # Those of multimodal models.
    "parts only": _EACH + "{{ m.role }}:{% for part in m.content %} {{ part.text }}{% endfor %}<e>" + _END
    + "{{ 'assistant:' if add_generation_prompt }}",
    "ends in a space": _EACH + "{{ m.role }}: {{ m.content }}{{ eos_token }}" + _END
    + "{{ 'assistant: ' if add_generation_prompt }}",
}  # fmt: skip


def with_template(text):
    Path("my.jinja").write_text(TEMPLATES.get(text, text), encoding="utf-8")
    return "data.chat_template=my.jinja"


def save_tokenizer(folder, text="", kind="bytes", **options):
    """It has a token for each byte, for each of `MARKS`, and for what is frequent in `text`."""
    bpe = Tokenizer(models.BPE())
    if kind == "bytes":
        bpe.pre_tokenizer, bpe.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        letters = pre_tokenizers.ByteLevel.alphabet()
    else:
        bpe.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        bpe.decoder, letters = decoders.Metaspace(prepend_scheme="first"), [*map(chr, range(33, 127)), "\n", "▁"]
    settings = {"special_tokens": MARKS, "initial_alphabet": letters, "show_progress": False}
    bpe.train_from_iterator([text], trainers.BpeTrainer(vocab_size=len(letters) + 80, **settings))
    PreTrainedTokenizerFast(tokenizer_object=bpe, bos_token="<s>", eos_token="</s>", **options).save_pretrained(folder)
    return f"data.tokenizer={folder}"


@pytest.fixture
def marked(recipe_file):
    """The training sequences as text, with what is learnt in brackets and the end token as $."""

    def marked(lines, *overrides):
        Path("held.jsonl").write_text(Path(with_lines(lines[0]).partition("=")[2]).read_text())
        data = [with_lines(*lines), "data.validation_path=held.jsonl", "data.sequence_length=400", "data.packing=false"]
        recipe = load_recipe(recipe_file, [*data, *overrides])
        tokenizer, texts = load_tokenizer(recipe), []
        for row in sequences_of(recipe).train:
            texts.append("")
            pairs = zip(row["input_ids"].tolist(), row["labels"].tolist(), strict=True)
            for learnt, run in itertools.groupby(pairs, lambda pair: pair[0] == pair[1]):
                text = tokenizer.spell([token for token, _ in run]).replace(tokenizer.added[tokenizer.end_id], "$")
                texts[-1] += f"[{text}]" if learnt else text
        return texts

    return marked
