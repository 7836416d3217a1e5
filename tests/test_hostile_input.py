"""Whatever a file holds, reading it ends soon, in documents or in a message."""

import bz2
import gzip
import io
import json
import lzma
import resource
import sys
import tempfile
import zipfile
from pathlib import Path

import pandas as pd
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from data_modules import sources
from data_modules.build.builder import dump_line
from data_modules.segment import find_paragraphs
from data_modules.segment.document import Notes, RawDocument
from data_modules.segment.sentences import SentenceSplitter, train_punkt
from data_modules.settings import CorpusSettings
from helpers import tar
from hrope.core.errors import HropeError

SEEDED = settings(max_examples=60, derandomize=True, deadline=None, database=None)
PIECES = [
    "text",
    "id",
    ",",
    ";",
    "\t",
    '"',
    "\n",
    "\r",
    "\0",
    "[",
    "]",
    "{",
    "}",
    ":",
    "1",
    "A b. ",
    " = T = ",
    "---\n",
]
PIECES += ["```", "> ", "(", "<|endoftext|>", "\ufeff", "\xa0", "。", ". ", "[" * 2000, "# coding: ", "\\ud800"]
TEXT = st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=25).map("".join)
BYTES = st.binary(max_size=200) | st.builds(str.encode, TEXT, st.sampled_from(["utf-8", "utf-16", "utf-16-le"]))
CHAT_KEYS = ["messages", "role", "content"]
KEYS = st.sampled_from(
    ["text", "data", "columns", "paragraphs", "labels", "split", "layout", "id", "0", "turn", "", *CHAT_KEYS]
)
VALUES = st.recursive(
    st.none() | st.integers() | st.floats() | st.sampled_from(["A b.", "", "train", "\ud800"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=4),
)
SPLITTER = SentenceSplitter(train_punkt("") | {"rules": 2})


def check(name, content, source="text"):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, name).write_bytes(content)
        try:
            found = list(sources.read(CorpusSettings(source=source, path=f"{folder}/{name}"), Notes()))
        except HropeError as error:
            assert name in str(error)
            return
    for document in found:
        document = find_paragraphs(document, Notes()) if isinstance(document, RawDocument) else document
        assert json.loads(dump_line(document))["id"] == document.id
        assert all("".join(SPLITTER.split(p.text)).encode() == p.text.encode() for p in document.paragraphs)


@pytest.mark.parametrize(
    "name", ["a.txt", "a.md", "a.py", "a.jsonl", "a.json", "a.csv", "a.tsv", "a.parquet", "a.tar", "a.txt.zst", "a.xz"]
)
@SEEDED
@given(BYTES)
def test_any_bytes(name, content):
    check(name, content)


@pytest.mark.parametrize(("name", "source"), [("a.raw", "wikitext"), ("a.jsonl", "segmented")])
@SEEDED
@given(BYTES)
def test_any_bytes_in_the_other_sources(name, source, content):
    check(name, content, source)


@pytest.mark.parametrize(("name", "source"), [("a.json", "text"), ("a.jsonl", "text"), ("a.jsonl", "segmented")])
@SEEDED
@given(st.lists(VALUES, min_size=1, max_size=3), st.sampled_from([0, 0, 0, 900, 990, 5000]))
def test_any_nesting(name, source, rows, depth):
    text = "\n".join(map(json.dumps, rows)).replace("null", "[" * depth + "null" + "]" * depth)
    check(name, text.encode(), source)


def zipped(files, compression=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(name), content, compression, compresslevel=1)
    return data.getvalue()


ROWS = b'{"text": "One row."}\n' * 9
WHOLE = {
    "a.parquet": pd.DataFrame({"text": ["One row.", None], "id": [1, 2]}).to_parquet(),
    "a.tar": tar({"a.txt": b"Text.", "b.jsonl.gz": gzip.compress(ROWS, mtime=0)}),
    "a.zip": zipped({"a.txt": b"Text.", "é/b.jsonl": ROWS}),
    "a.arrow": pyarrow.ipc.serialize_pandas(pd.DataFrame({"text": [["One row."], None]})).to_pybytes(),
    "a.jsonl.gz": gzip.compress(ROWS, mtime=0),
    "a.jsonl.bz2": bz2.compress(ROWS),
    "a.jsonl.xz": lzma.compress(ROWS),
    "a.jsonl.zst": pyarrow.compress(ROWS, "zstd", asbytes=True),
}


@pytest.mark.parametrize("name", WHOLE)
@SEEDED
@given(st.integers(0, 2000), st.binary(max_size=4))
def test_any_damage_to_a_binary_format(name, at, patch):
    content, at = WHOLE[name], at % len(WHOLE[name])
    check(name, content[:at] + patch + (content[at + len(patch) :] if patch else b""))


def bomb(start, filler, compress=gzip.compress):
    """Four gigabytes, as compressed pieces one after the other."""
    return compress(start) + compress(filler * (10**6 // len(filler))) * 4000


def repeated_text():
    column = pyarrow.DictionaryArray.from_arrays([0] * 1000, ["word " * 10**6])
    pyarrow.parquet.write_table(
        pyarrow.table({"text": column}),
        sink := pyarrow.BufferOutputStream(),
        store_schema=False,
        dictionary_pagesize_limit=10**8,
    )
    return sink.getvalue().to_pybytes()


BOMBS = {
    "cell.csv.gz": lambda: bomb(b'text\n"', b"a"),
    "rows.csv.bz2": lambda: bomb(b"text\n", b"a b\n", bz2.compress),
    "list.json.gz": lambda: bomb(b"[", b"[],"),
    "blank.txt.xz": lambda: bomb(b"a", b"\n", lambda data: lzma.compress(data, preset=0)),
    "many.tgz": lambda: gzip.compress(
        tar(dict.fromkeys(map("{}.txt.gz".format, range(99)), gzip.compress(b"a\n" * 10**7)))
    ),
    "many.zip": lambda: zipped(dict.fromkeys(map("{}.txt".format, range(6)), b"a" * 10**7)),
    "repeats.parquet": repeated_text,
}


def cap():
    """The system ends the command if it goes beyond these."""
    resource.setrlimit(resource.RLIMIT_CPU, (10, 10))
    if sys.platform == "linux":  # the libraries that the tests have loaded take address space of their own
        held = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (held + 2 * 10**9,) * 2)


@pytest.mark.parametrize("name", BOMBS)
def test_a_bomb_is_refused_within_caps_on_work_and_memory(cli, tmp_path, name):
    (tmp_path / name).write_bytes(BOMBS[name]())
    output = cli("prepare", "corpus=text", f"corpus.path={name}", "scale=tiny", before=cap).failed()
    assert "too large once unpacked" in output and "corpus.max_document_mb" in output
