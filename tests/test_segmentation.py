import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from data_modules import sources
from data_modules.build.tokenizer import train_bpe
from data_modules.segment import find_paragraphs
from data_modules.segment.document import Notes, RawDocument
from data_modules.segment.paragraphs import UNBALANCED
from data_modules.settings import CorpusSettings
from data_modules.sources.detect import detect_layout
from data_modules.store.tokens import WordCache, chunks, tokens_with_offsets
from helpers import build


def paragraphs(text, layout, notes=None):
    return [p.sentences for p in find_paragraphs(RawDocument(text, layout, ""), notes or Notes()).paragraphs]


def decoded(store, stream):
    decode = store.encoder.tokenizer.decode
    return [[decode(s.tolist()) for s in np.split(p.tokens, p.sentence_starts[1:])] for p in stream.paragraphs()]


@pytest.fixture(scope="module")
def store(prose):
    return build(prose)


def test_python_has_no_boundary_inside_strings_or_brackets():
    code = 'x = [1,\n\n  2]\n# note\ns = """a\n\nb"""\n  \n\n\ndef f():\n    return 1 + \\\n        2'
    assert paragraphs(code, "python") == [
        ["x = [1,\n\n  2]\n", "# note\n", 's = """a\n\nb"""\n\n'],
        ["def f():\n", "    return 1 + \\\n        2\n\n"],
    ]


def test_an_error_in_python_moves_no_earlier_boundary_and_reaches_no_further_than_the_next_statement():
    notes, code = Notes(), "x = (1,\n2)\ns = 'open\n)\n\ny = [3,\n\ndef f():\n    pass"
    assert paragraphs(code, "python", notes) == [
        ["x = (1,\n2)\n", "s = 'open\n", ")\n\n"],
        ["y = [3,\n\ndef f():\n", "    pass\n\n"],
    ]
    assert notes.counts[UNBALANCED] == 1


def test_valid_python_is_cut_where_pythons_own_tokenizer_cuts_it():
    files = sources.stdlib_files()
    for name in ("tokenize.py", "textwrap.py", "shlex.py", "json/encoder.py"):
        raw = RawDocument(files[name].read_text(), "python", "")
        assert find_paragraphs(raw, Notes()) == find_paragraphs(raw, Notes(), rules=2)


@pytest.mark.parametrize(
    ("layout", "text", "expected"),
    [
        ("python", "x = (1,\n2)\n)", [["x = (1,\n", "2)\n", ")\n\n"]]),
        ("indented", "  One and\n  two\nmore.", [["One and\n\n"], ["two more.\n\n"]]),
        ("markdown", "Two\n---\nSee\n- a\n\n- b\n- c", [["Two\n---\n\n"], ["See - a\n\n"], ["- b\n", "- c\n\n"]]),
    ],
)
def test_the_earlier_rules_find_the_paragraphs_that_they_did(layout, text, expected):
    found = find_paragraphs(RawDocument(text, layout, ""), Notes(), rules=2)
    assert [paragraph.sentences for paragraph in found.paragraphs] == expected


def test_the_margin_of_indented_prose_is_that_of_the_lines_so_far():
    flush, with_margin = "  One.\n  Two and\nmore.\n  Three.", "  One and\n  more.\n    Two.\n  And on."
    assert paragraphs(flush, "indented") == [["One.\n\n"], ["Two and more.\n\n"], ["Three.\n\n"]]
    assert paragraphs(with_margin, "indented") == [["One and more.\n\n"], ["Two. And on.\n\n"]]


def test_markdown_fences_lists_and_sections():
    text = "# One\nSome\nprose.\n```py\n# no heading\n\nx = 1\n```\nTwo\n---\n- a\n  b\n- c"
    document = find_paragraphs(RawDocument(text, "markdown", ""), Notes())
    assert [p.sentences for p in document.paragraphs] == [
        ["# One\n\n"],
        ["Some prose.\n\n"],
        ["```py\n", "# no heading\n\n", "x = 1\n", "```\n\n"],
        ["Two\n", "---\n\n"],
        ["- a b\n", "- c\n\n"],
    ]
    assert [p.labels["section"] for p in document.paragraphs] == [[0], [0], [0], [0], [1]]  # after the underline


def test_markdown_tells_indented_code_from_a_lists_own_lines_and_a_rule_from_front_matter():
    text = "---\nNo setting.\n\n---\n\n\tif a. b:\n\n\t    c\n\n1. One\n\n    More of\n    one.\n\n> ```\n> x\n> ```"
    assert paragraphs(text, "markdown") == [
        ["--- No setting.\n\n"],
        ["---\n\n"],
        ["\tif a. b:\n\n", "\t    c\n\n"],
        ["1. One\n\n"],
        ["More of one.\n\n"],
        ["> ```\n", "> x\n", "> ```\n\n"],
    ]


@pytest.mark.parametrize(
    ("text", "layout"),
    [
        ("It was a long way to the\nriver, and nobody had\nwalked it.\n\n" * 9, "blank_lines"),
        ("It was far. Nobody walked it.\nWe drove. It took an hour.\n" * 9, "lines"),
        (("Title\n\n" + "It was far. Nobody walked it.\n" * 3 + "\n") * 9, "lines"),
        ("One sentence a line.\nAs some people write.\nIt helps with diffs.\n\n" * 9, "blank_lines"),
        ("  It was a long way to the\nriver, and nobody had\nwalked it.\n  We did.\n" * 9, "indented"),
        ("Chapter\n  It was far. Nobody walked it.\n  We drove. It took an hour.\n" * 9, "lines"),
        ("वह घर गया।\nहम यहाँ रहे।\n" * 9, "lines"),
        ("天气很好。我们出去。\n他回家了。她也走了。\n" * 9, "lines"),
    ],
)
def test_the_layout_of_prose_is_recognised(text, layout):
    notes = Notes()
    assert detect_layout([text], "file", notes) == layout and not notes.warnings


def test_wrapped_prose_without_blank_lines_is_doubted():
    notes = Notes()
    detect_layout(["It was a long way to the\n" * 9], "book.txt", notes)
    assert "book.txt has no blank lines" in notes.warnings[0]


def test_a_token_belongs_to_its_first_visible_character(store):
    stream = store.encoder.encode_text("Bane tiso. Kura 好。他“é” baba.\n\n  Éne.", "blank_lines")
    found = decoded(store, stream)
    assert [[s.strip() for s in p] for p in found] == [["Bane tiso.", "Kura 好。", "他“é” baba."], ["Éne."]]
    assert found[0][-1].endswith("\n\n")


def test_a_rare_word_does_not_become_a_token_of_a_small_corpus():
    vocabulary = train_bpe(["The boat left. " * 9, "Ask quexley, only quexley."], 4096).get_vocab()
    assert "Ġboat" in vocabulary and not any("quex" in token for token in vocabulary)


def test_a_literal_end_of_text_stays_text(store):
    tokenizer, text = store.encoder.tokenizer, "a <|endoftext|> b"
    tokens = store.encoder.encode_text(text, "lines").tokens.tolist()
    assert tokenizer.token_to_id("<|endoftext|>") not in tokens and tokenizer.decode(tokens) == text


PIECES = st.sampled_from(
    [
        "\n",
        "\n\n",
        "\r\n",
        " ",
        "\t",
        ". A",
        "。",
        "```",
        "# ",
        "- ",
        '"""',
        "(",
        ")",
        "\x1c",
        "'s",
        "😀",
        "\u3000",
        "।",
        "[1]",
        " »",
        "    ",
    ]
)
TEXTS = st.lists(st.text(max_size=6) | PIECES, max_size=30).map("".join)


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(TEXTS, st.sampled_from(["blank_lines", "lines", "indented", "markdown", "python", "wikitext"]))
def test_any_text_survives_and_every_token_has_one_sentence_and_paragraph(store, text, layout):
    document = store.encoder.segment(find_paragraphs(RawDocument(text, layout, ""), Notes()))
    assert "".join(document.text.split()) == "".join(text.lstrip("\ufeff").split())
    if not document.paragraphs:
        return
    stream = store.encoder.encode(document)
    assert store.encoder.tokenizer.decode(stream.tokens.tolist()) == document.text
    assert stream.sizes.sum() == len(document.text.encode())
    assert stream.paragraph_starts[0] == 0 and set(stream.paragraph_starts) <= set(stream.sentence_starts)
    assert (np.diff(stream.sentence_starts, append=len(stream)) > 0).all()
    found = [store.encoder.tokenizer.decode(p.tokens.tolist()).strip() for p in stream.paragraphs()]
    assert found == [p.text.strip() for p in document.paragraphs]


@pytest.fixture(scope="module")
def gpt2(prose):
    return build(prose, tokenizer="gpt2", max_tokens=1000).encoder.tokenizer


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(TEXTS)
def test_the_word_cache_equals_the_tokenizer(gpt2, text):
    assert np.array_equal(WordCache(gpt2).tokens_with_offsets(text), tokens_with_offsets(gpt2, text))


def test_long_text_is_tokenised_in_chunks_without_a_trace(gpt2):
    text = "Some  words\n\n and more, " * 6000
    pieces = [piece for _, piece in chunks(text)]
    assert len(pieces) > 2 and [token for piece in pieces for token in gpt2.encode(piece).ids] == gpt2.encode(text).ids


def test_a_tokenizer_that_is_not_byte_level_finds_the_same_boundaries(prose):
    store = build(prose, tokenizer="google-bert/bert-base-uncased", max_tokens=1000)
    stream = store.encoder.encode_text("One cat. Two dogs!\n\nThree.", "blank_lines")
    assert decoded(store, stream) == [["one cat.", "two dogs!"], ["three."]]


ARTICLE = " \n = Title = \n \n First one . Next one . \n \n = = Part = = \n \n Legend \n = Win = \n Last . \n"


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ["= Title =\n", "First one . Next one .\n", "= = Part = =\n", "Legend\n", "= Win =\n", "Last .\n"]),
        (
            {"headings": "attach"},
            ["= Title =\nFirst one . Next one .\n", "= = Part = =\nLegend\n", "= Win =\n", "Last .\n"],
        ),
        ({"headings": "drop"}, ["First one . Next one .\n", "Legend\n", "= Win =\n", "Last .\n"]),
        ({"headings": "drop", "separators": "drop"}, ["First one . Next one .", " Legend", " = Win =", " Last . "]),
    ],
)
def test_wikitext_titles_headings_and_separators(tmp_path, options, expected):
    (tmp_path / "wiki.train.tokens").write_text(ARTICLE * 2)
    store = build(tmp_path, source="wikitext", **options)
    assert len(store.split("train")) == 2
    assert ["".join(p) for p in decoded(store, store.split("train").document(1))] == expected


def counts_of(settings, count):
    totals = {}
    for raw in sources.read(CorpusSettings(**settings), Notes()):
        documents, parts = totals.get(raw.split, (0, 0))
        totals[raw.split] = documents + 1, parts + count(find_paragraphs(raw, Notes()))
    return totals


WIKITEXT = {"train": (600, 23_767), "validation": (60, 2461), "test": (60, 2891)}


def test_the_known_counts_of_real_corpora(real_data):
    def count(**settings):
        return counts_of(settings, lambda document: len(document.paragraphs))

    assert count(source="wikitext", path=str(real_data / "wikitext-2")) == WIKITEXT
    assert count(source="wikitext", path=str(real_data / "wikitext-2-raw")) == {
        k: WIKITEXT[k] for k in ("validation", "test")
    }
    assert count(path=str(real_data / "openwebtext")) == {None: (1000, 19_961)}


@pytest.mark.parametrize("key", ["id", "path"], ids=["through datasets", "as files"])
def test_the_known_counts_of_wikitext_in_the_hubs_row_form(real_data, tmp_path, key):
    import pandas as pd

    for split, name in (("train", "train"), ("validation", "valid"), ("test", "test")):
        lines = (real_data / f"wikitext-2/wiki.{name}.tokens").read_text().split("\n")[:-1]
        rows = [line + "\n" if line.strip() else "" for line in lines]
        pd.DataFrame({"text": rows}).to_parquet(tmp_path / f"{split}-00000-of-00001.parquet")
    assert counts_of({"source": "wikitext", key: str(tmp_path)}, lambda document: len(document.paragraphs)) == WIKITEXT


@pytest.mark.parametrize(
    ("book", "opening"), [("11-0.txt", "Alice was beginning"), ("43-0.txt", "Mr. Utterson the lawyer")]
)
def test_gutenberg_books_come_out_as_paragraphs_without_their_licence(real_data, tmp_path, book, opening):
    store = build(real_data / "gutenberg" / book, dump=tmp_path / "dump.jsonl")
    texts = [
        "".join(p)
        for line in (tmp_path / "dump.jsonl").read_text().splitlines()
        for p in json.loads(line)["paragraphs"]
    ]
    assert len(next(text for text in texts if text.startswith(opening))) > 280
    assert not any("gutenberg" in text.lower() or "\n" in text.strip() for text in texts)
    assert all(store.info.splits[split].documents >= 10 for split in ("train", "validation", "test"))
