import bz2
import csv
import gzip
import io
import json
import lzma

import pandas as pd
import pyarrow
import pytest

from data_modules import sources
from data_modules.segment import find_paragraphs
from data_modules.segment.document import Notes
from data_modules.settings import CorpusSettings
from helpers import as_text, build, made_up_documents, settings_of, tar, write_lines
from hrope.core.errors import HropeError

TEXT = (
    "“Café au lait,” she said; it was a long\nway to the river, and nobody\nwalked it.\n\nWe drove – it took an hour.\n"
)
EXPECTED = [
    "“Café au lait,” she said; it was a long way to the river, and nobody walked it.\n\n",
    "We drove – it took an hour.\n\n",
]


def read(path, notes=None, **settings):
    notes = notes or Notes()
    documents = (find_paragraphs(raw, notes) for raw in sources.read(CorpusSettings(path=str(path), **settings), notes))
    return [[p.text for p in document.paragraphs] for document in documents if document.paragraphs]


def table(rows, delimiter=","):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows(rows)
    return text.getvalue().encode()


def lines(*rows):
    return "\n".join(row if row == "" else json.dumps(row) for row in rows).encode()


PARQUET = pd.DataFrame({"id": [1, 2], "Text": [None, TEXT]}).to_parquet()
FRAME = pd.DataFrame({"story": [None, TEXT], "year": [1, 2]})
SAME_TEXT = {
    "plain.txt": TEXT.encode(),
    "crlf.txt": TEXT.replace("\n", "\r\n").encode(),
    "cr.txt": TEXT.replace("\n", "\r").encode(),
    "mark.txt": TEXT.encode("utf-8-sig"),
    "wide.txt": TEXT.encode("utf-16"),
    "wide-unmarked.txt": TEXT.encode("utf-16-be"),
    "windows.txt": TEXT.encode("cp1252"),
    "blanks.txt": ("\n \n" + TEXT.replace("\n\n", " \n \t\n\n\n")).encode(),
    "unended.txt": TEXT.rstrip().encode(),
    "UPPER.TXT": TEXT.encode(),
    "page.md": TEXT.encode(),
    "shard_07": TEXT.encode("utf-16"),
    "stories.dev.gz": gzip.compress(TEXT.encode()),
    "rows_07": lines({"text": None}, {"text": TEXT}),
    "rows.txt": b"\xef\xbb\xbf" + lines({"id": 1, "text": TEXT}),
    "rows.data.bz2": bz2.compress(json.dumps([{"story": TEXT}], indent=2).encode()),
    "tagged.txt": f'<doc id="4" title="A > B">\r\n{TEXT}</doc>\r\n'.encode(),
    "a.txt.gz": gzip.compress(TEXT.encode()),
    "a.TXT.BZ2": bz2.compress(TEXT.encode()),
    "a.jsonl.xz": lzma.compress(lines({"text": TEXT})),
    "a.jsonl.zst": pyarrow.compress(lines({"text": TEXT}), "zstd", asbytes=True),
    "gaps.jsonl": lines(
        {"TEXT": None, "url": "x"}, "", None, {}, {"TEXT": " "}, {"TEXT": TEXT.replace("\n", "\r\n"), "url": "y"}
    ),
    "strings.jsonl": lines(TEXT),
    "list.json": json.dumps([{"id": 1, "story": TEXT}], indent=1).encode("utf-16"),
    "lines.json": lines({"text": ""}, {"text": TEXT}),
    "wrapped.json": json.dumps({"version": 1, "data": [{"text": TEXT}]}).encode(),
    "pandas.json": pd.DataFrame({"text": [TEXT], "id": [3]}).to_json().encode(),
    "comma.csv": table([["id", "text"], [1, ""], [], [2, TEXT]]),
    "semicolon.csv": b"\xef\xbb\xbf" + table([["ID", " Text "], ["", ""], [1, TEXT]], ";"),
    "titled.csv": b"My export\n\n" + table([["text"], [TEXT]]),
    "tabs.tsv": table([["text", "id"], [TEXT, 1]], "\t"),
    "a.parquet": PARQUET,
    "a.parquet.gz": gzip.compress(PARQUET),
    "doubled.txt": TEXT.replace("\n", "\r\r\n").encode(),
    "indented.txt": ("\t" + TEXT.replace("\n\n", "\n\t")).encode(),
    "yaml.md": f"---\n# for the site\ntitle: 'River'\ntags:\n  - a\n---\n{TEXT}".encode(),
    "toml.md": f'+++\ntitle = "River"\n+++\n\n{TEXT}'.encode(),
    "array.jsonl": json.dumps([{"text": TEXT}], indent=2).encode(),
    "one-line-array.ndjson": json.dumps([{"text": TEXT}]).encode(),
    "nan.jsonl": lines({"text": float("nan")}, {"text": TEXT}),
    **{
        f"{form}.json": FRAME.to_json(orient=form).encode()
        for form in ("split", "index", "columns", "table", "records")
    },
    "unusual.csv": b"Stories of the river;\n\n" + table([["nr", "story"], [1, TEXT]], ";"),
    "padded.csv": b"Stories,,\n,,\n" + table([["nr", "year", "story"], [1, 2, TEXT]]),
    "comment.csv": b"# by Ann, in March\n" + table([["nr", "story"], [1, TEXT]]),
    "bare.md": f"---\n---\n{TEXT}".encode(),
    "preamble.csv": b"Made by,Ann\nYear,2024\n\n" + table([["id", "text"], [1, TEXT]]),
    "doubled.csv": table([["id", "text"], [1, TEXT]]).replace(b"\r\n", b"\r\r\n"),
    "a.tar": tar({"./a.txt": TEXT.encode(), "./._a.txt": b"\0", "logo.png": b"\0"}),
    "a.tgz": gzip.compress(tar({"README.md": b"A card.", "data/a.jsonl": lines({"text": TEXT})})),
    "v1.0-subset_data": tar({"a.txt": TEXT.encode()}),
    "subset.tar": tar({"web/subset-1_data.xz": lzma.compress(tar({"a.txt": TEXT.encode()}))}),
    "gutenberg.txt": f"Title: X\n\n*** START OF THE PROJECT GUTENBERG EBOOK\nX ***\n{TEXT}\n".encode()
    + b"*** END OF THE PROJECT GUTENBERG EBOOK X ***\nLicence",
}


@pytest.mark.parametrize("name", SAME_TEXT)
def test_the_same_text_gives_the_same_document(tmp_path, name):
    (tmp_path / name).write_bytes(SAME_TEXT[name])
    assert read(tmp_path) == read(tmp_path / name) == read(tmp_path / "*") == read(tmp_path / "**" / "*") == [EXPECTED]


def test_a_guessed_encoding_is_reported_with_its_setting(tmp_path):
    path, guessed, told = tmp_path / "a.txt", Notes(), Notes()
    path.write_bytes(TEXT.encode("cp1252"))
    assert read(path, guessed) == read(path, told, encoding="cp1252")
    assert "read as cp1252" in guessed.warnings[0] and "corpus.encoding" in guessed.warnings[0] and not told.warnings
    assert guessed.counts["files read as cp1252"] == 1


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"\x7fELF\x02\x01\x01" + bytes(99), r"a\.txt, line 1: this is a binary file"),
        ("a.txt", "é è\nà ü\n".encode() + b"\xe9", r"a\.txt, line 3: not valid utf-8.*corpus\.encoding"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b\n', r"a\.jsonl, line 3: broken JSON"),
        ("a.json", b'[\n{"text": "a"},\n\n{"text" 1}]', r"a\.json, line 4: broken JSON"),
        ("a.jsonl", lines({"text": "a"}, {"other": "b"}), r"a\.jsonl, line 2: the column 'text' is missing"),
        ("a.jsonl", lines({"text": "a"}, {"text": 5}), r"line 2: expected text but found int"),
        ("a.jsonl", lines({"left": "a", "right": "b"}), r"line 1: .*corpus\.column.*left, right"),
        ("a.csv", b"id,text\n1,a\n2,b, c\n", r"a\.csv, line 3: broken table"),
        ("a.csv", b'id,text\n1,"a\n2,b\n', r"a\.csv, line 2: broken table"),
        ("a.csv", b"This file has no header at all.\nOnly text.\n", r"line 1: this looks like text"),
        ("a.csv", b"7,It rained.\n8,We left.\n", r"line 1: this looks like text, not a header.*corpus\.header=0"),
        ("a.csv", b"My notes\n\nnote\nIt rained.\n", r"line 1: .*corpus\.header"),
        ("a.csv", b"kind,note\ntext,It rained\nfilm,We left\n", r"corpus\.column.*Candidates: kind, note"),
        ("a.csv", b"content,note\nrain,It rained\nwalk,We left\n", r"corpus\.column.*Candidates: content, note"),
        ("a.csv", b'id,text\n1,"Go," he said\n', r"line 2: broken table.*corpus\.quoting=none"),
        ("a.jsonl", b'{"text": "a"}\n' + b'{"a":' * 10**5, r"line 2: broken JSON .*nested"),
        ("a.jsonl", b'{"text": "a", "n": ' + b"9" * 10**4 + b"}", r"line 1: broken JSON .*too large"),
        ("a.tar", tar({"a.tar": tar({"a.tar": tar({"a.tar": tar({})})})}), r"archive within 3 others"),
        ("a.tar", tar({"a.txt": b"x" * 2000})[:1000], r"Could not read a\.tar"),
        ("a.tar", tar({"logo": b"\x89PNG\r\n\x1a\n" + bytes(99)}), r"is empty.*skipped files of an unknown type"),
        ("a.tex", b"Text.", r"holds no file.*pandoc -f latex"),
        ("a.parquet", b"PAR1 broken", r"a\.parquet is not a readable parquet"),
        ("a.txt.gz", gzip.compress(TEXT.encode())[:-9], r"Could not read .*a\.txt\.gz"),
        ("a.txt", b" \n\n", r"is empty"),
        ("a.csv", b"id,text\n", r"is empty"),
        ("a.csv", b"id\n1\n2\n", r"line 2: it is not clear which column holds the text"),
        ("a.docx", b"PK\3\4" + bytes(99), r"holds no file that corpus=text reads"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_bad_files_are_named_with_line_and_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(HropeError, match=message):
        build(tmp_path)


def test_a_wrong_column_or_an_oversized_document_says_what_to_set(tmp_path):
    path = write_lines(tmp_path / "a.jsonl", [{"text": "word " * 300}])
    with pytest.raises(HropeError, match=r"no column 'txt'.*Candidates: text"):
        build(path, column="txt")
    with pytest.raises(HropeError, match=r"a\.jsonl, line 1.*corpus\.max_document_mb"):
        build(path, max_document_mb=0.00005)


def test_whatever_is_skipped_is_counted(tmp_path):
    for name, content in {"a.jsonl": SAME_TEXT["gaps.jsonl"], "b.txt": b"", "c.png": b"x", "d.py": b"x = (\n"}.items():
        (tmp_path / name).write_bytes(content)
    notes = build(tmp_path).info.notes
    assert notes["skipped empty rows and files"] == 5 and notes["skipped files of an unknown type (.png)"] == 1
    assert notes["Python files with unbalanced brackets"] == 1


CZECH = "Příliš žluťoučký kůň se pásl na louce u řeky a děti ho přišly nakrmit čerstvým senem."
RUSSIAN = "Вечером мы долго сидели у реки и говорили о старом доме."


@pytest.mark.parametrize(
    ("name", "text", "encoding"),
    [
        ("a.txt", CZECH, "cp1250"),
        ("a.txt", RUSSIAN, "koi8-r"),
        ("a.txt", RUSSIAN, "utf-16-le"),
        ("a.txt", "駅の近くに新しい本屋ができたので、昨日の午後に友達と行ってみました。", "shift_jis"),
        ("a.txt", "駅の近くに新しい本屋ができた。", "iso2022_jp"),
        ("a.txt", "역 근처에 새 서점이 생겼다.", "iso2022_kr"),
        ("a.txt", "The terminal prints \x1b[31mred\x1b(B\x1b[m words." + " More words." * 50, "ascii"),
        ("a.txt", "Plain words. " * 200_000 + "The café is “open”.", "cp1252"),
        ("a.txt", "BMX über alles.", "utf-8"),
        ("a.py", "# coding: koi8-r\nyes = 'да'", "koi8-r"),
        ("a.py", "# The coding: rot13 is a toy\nx = 'é'", "utf-8"),
    ],
    ids=lambda value: value[:9],
)
def test_an_encoding_is_recognised(tmp_path, name, text, encoding):
    (tmp_path / name).write_bytes(text.encode(encoding))
    assert read(tmp_path) == [[text + "\n\n"]]


def test_a_told_encoding_leaves_the_unicode_files_beside_it_alone(tmp_path):
    for encoding in ("cp1252", "utf-8", "utf-16"):
        (tmp_path / f"{encoding}.txt").write_bytes(TEXT.encode(encoding))
    assert read(tmp_path, encoding="cp1252") == [EXPECTED] * 3


@pytest.mark.parametrize(
    ("name", "content", "settings", "expected", "warning"),
    [
        ("a.tsv", 'n\ttext\n1\t"Go," he said.\n2\t"Why\n3\tnot"', {}, ['"Go," he said.', '"Why', 'not"'], ""),
        ("a.tsv", 'text\n"Go," he said.\nI went.', {}, ['"Go," he said.', "I went."], ""),
        ("a.tsv", 'n\ttext\n1\t"He said ""go""."', {}, ['He said "go".'], ""),
        ("a.tsv", 'n\ttext\n1\t"Go home."', {"quoting": "none"}, ['"Go home."'], ""),
        ("a.tsv", 'n\ttext\tx\n1\t"Why\n2\tnot"\t3', {}, ["Why\n2\tnot"], "corpus.quoting"),
        ("a.tsv", 'n\ttext\n1\t"Why\n2\tnot"', {"quoting": "csv"}, ["Why\n2\tnot"], ""),
        ("a.csv", "7,It rained.\n8,We left.", {"header": 0}, ["It rained.", "We left."], ""),
        ("a.csv", "My notes\n\nnote\nIt rained.", {"header": 3}, ["It rained."], ""),
        ("a.csv", "kind,note\ntext,It rained", {"column": "note"}, ["It rained"], ""),
        ("a.csv", "kind,note\ntext,It rained", {"column": "kind"}, ["text"], "about one word a row"),
        ("a.csv", "title,text\nOn rain,今天下雨", {}, ["今天下雨"], ""),
        ("a.txt", 'A b.<|endoftext|>"C."\n<|endoftext|>\nE f.\n</s>\nG.', {}, ["A b.", '"C."', "E f.", "G."], ""),
        ("a.txt", "It ends in <|endoftext|> here.", {}, ["It ends in <|endoftext|> here."], "stays text"),
        ("a.htm", "<b>Go.</b>", {}, ["<b>Go.</b>"], "pandoc -f html"),
        ("a.rst", "Go.", {}, ["Go."], "pandoc -f rst"),
        ("a.txt", "A [[weir|dam]].", {}, ["A [[weir|dam]]."], "pandoc -f mediawiki"),
        ("a.txt", "\\documentclass{book}", {}, ["\\documentclass{book}"], "pandoc -f latex"),
    ],
)
def test_what_is_doubtful_is_said_and_can_be_set(tmp_path, name, content, settings, expected, warning):
    (tmp_path / name).write_text(content, encoding="utf-8")
    notes = Notes()
    found = sources.read(CorpusSettings(path=str(tmp_path / name), layout="lines", **settings), notes)
    assert [raw.text.strip() for raw in found] == expected
    assert warning in notes.warnings[0] if warning else not notes.warnings


def test_a_file_of_many_marked_documents_may_exceed_the_limit_of_one(tmp_path):
    (tmp_path / "a.txt").write_text("A short story.\n<|endoftext|>\n" * 500)
    assert read(tmp_path, max_document_mb=0.001) == [["A short story.\n\n"]] * 500


@pytest.mark.parametrize("extension", ["jsonl", "txt"])
@pytest.mark.parametrize("packed", [False, True])
def test_cards_and_licences_leave_the_given_splits_alone(tmp_path, extension, packed):
    files = {f"{split}.{extension}": json.dumps(f"Of {split}.").encode() for split in ("train", "dev", "test")}
    files |= {"README.md": b"A card.", "LICENSE.txt": b"Free.", "dataset_infos.json": b'{"size": 3}'}
    files |= {"about.md": b"More.", "load.py": b"x = 1"} if extension == "jsonl" else {}
    for name, content in ({"data.tar": tar(files)} if packed else files).items():
        (tmp_path / name).write_bytes(content)
    found = {raw.split: raw.text.strip('"') for raw in sources.read(CorpusSettings(path=str(tmp_path)), Notes())}
    assert found == {"train": "Of train.", "validation": "Of dev.", "test": "Of test."}


def test_a_readme_among_other_pages_is_a_page(tmp_path):
    for name in ("README.md", "usage.md"):
        (tmp_path / name).write_text("A page.")
    assert len(read(tmp_path)) == 2


def test_links_are_followed_but_no_file_is_read_twice(tmp_path):
    for name in ("corpus/inner/a.txt", "linked/b.txt", "beside.txt"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    links = {"inner/up": "..", "inner/again": ".", "parent": "..", "more": "../linked", "same.txt": "inner/a.txt"}
    for link, target in links.items():
        (tmp_path / "corpus" / link).symlink_to(target)
    for path in ("corpus", "corpus/**", "corpus/**/*.txt"):
        assert read(tmp_path / path) == [["corpus/inner/a.txt\n\n"], ["linked/b.txt\n\n"]]


def test_the_layout_can_be_told(tmp_path):
    (tmp_path / "a.txt").write_text(TEXT)
    assert len(read(tmp_path, layout="lines")[0]) == 4


def test_file_names_give_splits_only_when_all_have_one(tmp_path):
    def splits():
        return [raw.split for raw in sources.read(CorpusSettings(path=str(tmp_path)), Notes())]

    for name, expected in (("test.txt", [None]), ("train.txt", ["test", "train"]), ("notes.txt", [None] * 3)):
        (tmp_path / name).write_text(TEXT)
        assert splits() == expected


@pytest.mark.parametrize(
    ("corpus", "column", "file"),
    [
        ("openwebtext", "text", "train-0.parquet"),
        ("python_code", "content", "file-1.json.gz"),
        ("hub", "story", "train.jsonl"),
    ],
)
def test_hub_corpora_stream_through_datasets_up_to_the_budget(tmp_path, corpus, column, file):
    texts = [
        f"def f{n}():\n    return {n}\n\n" * 30 if corpus == "python_code" else as_text(d)
        for n, d in enumerate(made_up_documents(400))
    ]
    frame = pd.DataFrame({"path": "x", column: texts})
    frame.to_parquet(tmp_path / file) if "parquet" in file else frame.to_json(
        tmp_path / file, orient="records", lines=True
    )
    chosen = settings_of(
        "scale=tiny", f"corpus={corpus}", f"corpus.id={tmp_path}", f"corpus.column={column}", "corpus.max_tokens=5000"
    )
    info = build(None, **chosen.corpus.model_dump(exclude={"path"})).info
    assert info.notes["rows read before the train stream was left"] == 300
    assert 5000 <= info.splits["train"].tokens < 7000 and info.splits["test"].documents == 60
    assert info.layout == ("python" if corpus == "python_code" else "blank_lines")


def test_segments_from_another_tool_get_whitespace_and_labels(tmp_path):
    row = {
        "split": "train",
        "paragraphs": [["A b.", "C d."], ["E f."]],
        "labels": {"turn": [["me", "you"], "me"], "page": [7, 9]},
    }
    store = build(write_lines(tmp_path / "a.jsonl", [row]), source="segmented")
    document = store.split("train").document(0)
    assert store.encoder.tokenizer.decode(document.tokens.tolist()) == "A b. C d.\n\nE f.\n\n"
    assert {axis: values.tolist() for axis, values in document.labels.items()} == {"page": [7, 7, 9], "turn": [0, 1, 2]}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"paragraphs": ["flat"]}, "each a list of sentences"),
        ({"text": "a"}, '"paragraphs" must be'),
        ({"paragraphs": [["a"]], "split": "tset"}, "the split is 'tset'"),
        ({"paragraphs": [["a"]], "labels": {"turn": [1, 2]}}, "one entry for each"),
        ({"paragraphs": [["a"]], "labels": {"../x": [1]}}, "cannot name labels"),
    ],
)
def test_a_malformed_segmented_line_is_named(tmp_path, row, message):
    with pytest.raises(HropeError, match=f"a.jsonl, line 2: .*{message}"):
        build(write_lines(tmp_path / "a.jsonl", [{"paragraphs": [["a"]]}, row]), source="segmented")
