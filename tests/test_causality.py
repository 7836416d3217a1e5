"""A token's coordinates depend on no later token."""

import gzip
import json
import random
import unicodedata
from pathlib import Path
from typing import get_args

import numpy as np
import pytest
from tokenizers import normalizers

from data_modules.build.tokenizer import train_bpe
from data_modules.segment.sentences import SentenceSplitter
from data_modules.settings import Layout
from data_modules.store.encoder import Encoder
from data_modules.store.tokens import token_texts
from tiny_models import llama2_tokenizer

PIECES = [
    *["\n", "\n", "\n\n", "\n\n", " ", " ", " ", "  ", "\n  ", "\n    ", ". ", ". ", "! ", "? ", "...", ":"],
    *["The", "the", "A", "Tom said.", "Dr", "etc", "St", "3", "12", "É", "é", "好", "と", "。", "।", "—"],
    *['"', "'", "“", "”", "«", "»", "」", "(", ")", "[", "]", "[1]", '"""', "\\", "def f", "`", "```"],
    *["\n#", "\n# ", "\n- ", "\n1. ", "\n---", "\n> ", "\n= ", "\n= = ", " = =", " =", "*", "|"],
]


def encoder_of(tokenizer, rules=3, headings="paragraph"):
    encoder = Encoder(Path(), headings, "keep")
    encoder.tokenizer = tokenizer
    encoder._splitter = SentenceSplitter({"abbreviations": ["##"], "titles": [], "rules": rules})
    return encoder


def table(stream):
    """A row for each token: its id and all its coordinates."""
    return np.stack([stream.tokens, *stream.coordinates(0, len(stream), "global").values()], axis=1)


def disagree(first, second):
    """Whether the tokens that two streams begin with in common have different coordinates."""
    length = min(len(first), len(second))
    first, second = table(first)[:length], table(second)[:length]
    shared = np.cumprod(first[:, 0] == second[:, 0]).sum()
    return not np.array_equal(first[:shared], second[:shared])


def random_texts(count):
    rng = random.Random(0)
    return ["".join([rng.choice(["A", "  A", "A\n\n"]), *rng.choices(PIECES, k=14)]) for _ in range(count)]


def changed_prefixes(encoder, text, layout, ends):
    whole = encoder.encode_text(text, layout)
    return [text[:end] for end in ends if disagree(encoder.encode_text(text[:end], layout), whole)]


@pytest.mark.parametrize("layout", get_args(Layout))
def test_the_coordinates_of_a_prefix_are_the_prefix_of_the_coordinates(layout):
    tokenizer = train_bpe(random_texts(60), 300)
    encoders = [encoder_of(tokenizer, headings=policy) for policy in ("paragraph", "attach")]
    for number, text in enumerate(random_texts(24)):
        assert not changed_prefixes(encoders[number % 2], text, layout, range(3, len(text))), text


@pytest.mark.parametrize(
    ("layout", "text"),
    [
        ("blank_lines", 'We ran. "No!" Tom said. It fell. [3] So.'),
        ("indented", '  "No!" Tom said.\n  We\nleft.'),
        ("wikitext", "= T =\n\nOne .\n\n= = A . B = =\n\nTwo ."),
        ("markdown", "A\n\nOne. Two\n---\n\nThree. Four:\n- a\n- b. C\n\n#5 is it"),
        ("python", "x = (1,\n     2)\ns = '''a\n\nb'''\ny = ]\n"),
    ],
)
def test_the_earlier_rules_looked_ahead_where_these_do_not(layout, text):
    now, earlier = (encoder_of(train_bpe([], 257), rules) for rules in (3, 2))
    assert earlier.looks_ahead and changed_prefixes(earlier, text, layout, range(3, len(text)))
    assert not now.looks_ahead and not changed_prefixes(now, text, layout, range(3, len(text)))


@pytest.mark.parametrize("tokenizer", [train_bpe(["“。好 É"] * 3, 261), llama2_tokenizer()], ids=["GPT-2", "Llama"])
def test_the_first_bytes_of_a_character_do_not_give_it_away(tokenizer):
    encoder = encoder_of(tokenizer)
    for opens, goes_on in (("好。“他", "好。”他"), ("Go! Élan", "Go! élan"), ("好。「他", "好。」他")):
        first, second = (encoder.encode_text(text, "lines") for text in (opens, goes_on))
        assert first.sentence_starts[1] not in second.sentence_starts and not disagree(first, second)

    whole = encoder.encode_text("好。他说：“走。”“好。”\n\nÉ va. É là! é. 他\n\n“A.”", "blank_lines")
    tokens = whole.tokens.tolist()
    for end in range(1, len(tokens) + 1):
        text = "".join(token_texts(tokenizer, tokens[:end]))
        assert not disagree(encoder.structure_of(tokens[:end], text, "blank_lines"), whole), text


def test_prefixes_of_web_text(real_data):
    with gzip.open(real_data / "openwebtext/openwebtext-1000.jsonl.gz") as rows:
        texts = [json.loads(next(rows))["text"][:1500] for _ in range(20)]
    encoder = encoder_of(train_bpe(texts, 1000))
    for text in texts:
        ends = [at + 3 for at, character in enumerate(text) if character in ".!?"]
        assert not changed_prefixes(encoder, text, "blank_lines", ends)


def test_a_stray_byte_changes_no_earlier_text():
    tokenizer = llama2_tokenizer(template=None)
    tokens = [*tokenizer.encode("a 好").ids, tokenizer.token_to_id("<0x80>"), *tokenizer.encode("b.\n\nc").ids]
    assert "好" not in tokenizer.decode(tokens)  # the decoder gives up on the whole run of bytes
    texts = token_texts(tokenizer, tokens)
    assert "".join(texts) == "a 好\ufffd b.\n\nc"
    stream = encoder_of(tokenizer).structure_of(tokens, "".join(texts), "blank_lines")
    assert stream.paragraph_starts.tolist() == [0, len(tokens) - 1]


@pytest.mark.parametrize("normalizer", [normalizers.NFC(), normalizers.Lowercase()], ids=["NFC", "lowercase"])
def test_a_normalising_tokenizer_moves_no_boundary(normalizer):
    sentences = ["Über Äpfel wächst Öl. ", "Früh läuft Jörg.\n\n", "Schön müde. ", "Ära vorüber."]
    tokenizer = train_bpe(sentences * 3, 330)
    tokenizer.normalizer = normalizer
    encoder, text = encoder_of(tokenizer), unicodedata.normalize("NFD", "".join(sentences))
    encoded, expected = encoder.encode_text(text, "blank_lines"), [s.lower().strip() for s in sentences]
    for stream in (encoded, encoder.structure_of(encoded.tokens.tolist(), text, "blank_lines")):
        found = [tokenizer.decode(part.tolist()) for part in np.split(stream.tokens, stream.sentence_starts[1:])]
        assert [unicodedata.normalize("NFC", s).lower().strip() for s in found] == expected
        assert stream.paragraph_starts.tolist() == [0, stream.sentence_starts[2]]
