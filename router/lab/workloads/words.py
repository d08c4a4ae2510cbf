"""Seeded text, and a tokenizer for it that needs no download."""

import json
import random
from pathlib import Path

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

# Common enough to be one token each, after a space, in any English-speaking model's vocabulary.
WORDS = """
air area art bank bed body book box boy car case cell child city class color cost court data day
door end event eye face fact field film fire fish food foot force form game girl goal group hair
hand head heart home hour house idea job key kind land law level life light line list love man map
mind model money month music name need news night note page paper part party place plan plant point
power price rate river road role room rule school sea side sign site size song sound space star
state step stone story table task team test time town tree type unit value view voice wall war water
way week wind word work world year
""".split()  # noqa: SIM905
ANSWER_WORDS = ["one", "two", "three", "four", "five"]

_TEMPLATE = (
    "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def text_of(seed: object, tokens: int) -> str:
    """A longer text from the same seed starts with the shorter one."""
    return " ".join(random.Random(str(seed)).choices(WORDS, k=tokens))


def write_tokenizer(folder: Path) -> Path:
    """Each of the words is a token, and anything else is spelled in bytes."""
    as_bytes = [*range(33, 127), *range(161, 173), *range(174, 324)]
    words = [*WORDS, *ANSWER_WORDS]
    roles = ["system", "user", "assistant", "tools"]
    tokens = [*map(chr, as_bytes), *words, *(f"Ġ{word}" for word in words), *roles]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], ignore_merges=True, byte_level=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r" ?\p{L}+|\P{L}"))
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(folder / "tokenizer.json")
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": _TEMPLATE}))
    return folder
