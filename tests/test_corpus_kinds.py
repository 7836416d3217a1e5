"""Chats, lists, nested columns, saved data sets, zip files and code, and files that only look like prose."""

import json
import zipfile

import datasets
import pandas as pd
import pytest
from test_hostile_input import zipped

from data_modules import sources
from data_modules.segment import find_paragraphs
from data_modules.segment.document import Notes
from data_modules.segment.sentences import SentenceSplitter, train_punkt
from data_modules.settings import CorpusSettings
from helpers import build, made_up_documents, settings_of, write_lines
from hrope.cli.arguments import parse_arguments, quoted
from hrope.cli.train import with_each_corpus
from hrope.core.errors import HropeError

SPLITTER = SentenceSplitter(train_punkt(""))


def read(path, notes=None, **settings):
    """For each document its paragraphs, and for each of those its sentences without the whitespace after them."""
    notes = notes or Notes()
    found = (
        find_paragraphs(raw, notes) for raw in sources.read(CorpusSettings(path=path and str(path), **settings), notes)
    )
    return [
        [[s.rstrip() for s in SPLITTER.split_paragraph(p, d.layout).sentences] for p in d.paragraphs] for d in found
    ]


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


ANSWER = "Knead it. Then wait.\r\n\r\n```c\nif (warm) {\n\n  rise(); // Slowly. Do not rush\n}\n```\n1. Bake it. Eat."
TURNS = [("system", "Be brief."), ("user", "How is bread made?"), ("assistant", None), ("assistant", ANSWER)]
CODE_IN_TURN = ["```c", "if (warm) {", "  rise(); // Slowly. Do not rush", "}", "```"]
CHAT = [["Be brief."], ["How is bread made?"], ["Knead it.", "Then wait.", *CODE_IN_TURN, "1. Bake it.", "Eat."]]
MESSAGES = [{"role": role, "content": text} for role, text in TURNS]
CALL = [{"type": "function", "function": {"name": "look_up", "arguments": '{"dish": "rye bread"}'}}]
PICTURE = {"type": "image_url", "image_url": {"url": "loaf.png"}}
CHATS = {
    "tools": {
        "tools": json.dumps(CALL * 9),
        "messages": [turn if turn["content"] else {"role": "assistant", "tool_calls": CALL} for turn in MESSAGES],
    },
    "from": {"system": "You are a baker. " * 20, "Conversations": [{"From": r, "Value": text} for r, text in TURNS]},
    "parts": {"messages": [{"role": r, "content": [PICTURE, {"type": "text", "text": text}]} for r, text in TURNS]},
    "unusual name": {"topic": "bread", "exchange": [{"speaker": role, "text": text} for role, text in TURNS]},
    "strings": {"dialog": [text for _, text in TURNS]},
    "quoted": {"id": "a1", "messages": json.dumps(MESSAGES)},
}


@pytest.mark.parametrize("shape", CHATS)
def test_a_turn_is_a_paragraph_in_every_format(tmp_path, shape):
    row, notes = CHATS[shape], Notes()
    pd.DataFrame([row, row]).to_parquet(tmp_path / "a.parquet")
    write(tmp_path, {"a.json": json.dumps([row, row], indent=1)})
    write_lines(tmp_path / "a.jsonl", [row, row])
    assert read(tmp_path, notes) == [CHAT] * 6 and not notes.warnings
    assert notes.counts["skipped turns without text, such as tool calls"] == 6


@pytest.mark.parametrize("value", [{"model": "a", "messages": MESSAGES}, MESSAGES])
def test_a_json_file_may_be_one_chat(tmp_path, value):
    assert read(write(tmp_path, {"a.json": json.dumps(value, indent=1)})) == [CHAT]


def test_turns_of_several_shapes_pass_through_datasets(tmp_path):
    mixed = [{"role": "system", "content": [{"type": "text", "text": "Be brief."}]}, *CHATS["tools"]["messages"][1:]]
    (tmp_path / "hub").mkdir()
    file = write_lines(tmp_path / "hub/train.jsonl", [{"messages": mixed if hasattr(datasets, "Json") else MESSAGES}])
    datasets.Dataset.from_json(str(file), cache_dir=tmp_path / "cache").save_to_disk(tmp_path / "saved")
    assert read(None, source="hub", id=str(file.parent)) == read(tmp_path / "saved") == [CHAT]


GIVEN = ['"No!" Tom said.', "a line without a mark"]
LONG = "The mill stood by the weir. It ground rye for three villages."
CUT = ["The mill stood by the weir.", "It ground rye for three villages."]


@pytest.mark.parametrize(
    ("row", "column", "expected"),
    [
        ({"title": "Mills", "Text": [GIVEN[0], None, "", "a line\nwithout a mark"]}, None, [GIVEN]),
        ({"title": "On mills", "sentences": [GIVEN, [], CUT]}, None, [GIVEN, CUT]),
        ({"title": "On mills", "abstract": GIVEN}, "abstract", [GIVEN]),
        ({"id": "a1", "passages": [LONG, LONG]}, None, [CUT, CUT]),
        ({"paragraphs": [LONG, "It burned."]}, None, [CUT, ["It burned."]]),
        ({"title": "On mills", "Page": {"body": {"text": LONG}}}, "page.body.text", [CUT]),
        ({"page": {"lang": "en", "text": LONG}}, None, [CUT]),
        ({"sections": [{"head": "The mill", "text": LONG}] * 2}, "sections.text", [CUT, CUT]),
        ({"page.text": LONG, "page": {"text": "Not this."}}, "page.text", [CUT]),
        ({"story": LONG, "tags": ["mill", "rye"], "meta": {"by": "a miller"}}, None, [CUT]),
    ],
)  # fmt: skip
def test_lists_and_nested_columns(tmp_path, row, column, expected):
    assert read(write_lines(tmp_path / "a.jsonl", [row, row]), column=column) == [expected] * 2


@pytest.mark.parametrize(
    ("row", "column", "message"),
    [
        ({"title": "On mills", "abstract": CUT}, None, "not clear.*title, abstract"),
        ({"title": "On mills", "parts": [{"head": "The mill", "words": LONG}]}, None, r"not clear.*parts\.words"),
        ({"title": "On old mills", "parts": {"a": "It stood.", "b": "It fell."}}, None, r"not clear.*parts\.a"),
        ({"system": LONG, "conversation": [{"input": "Why so?", "output": "It fell."}]}, None, r"conversation\.input"),
        ({"system": LONG * 9, "history": MESSAGES}, None, "not clear.*system, history"),
        ({"tools": LONG * 9, "data": {"messages": MESSAGES}}, None, r"not clear.*data\.messages"),
        ({"chosen": MESSAGES, "rejected": MESSAGES}, None, "not clear.*chosen, rejected"),
        ({"page": {"text": LONG}}, "page", r"no column 'page' with text.*page\.text"),
        ({"tokens": LONG.split()}, None, "lists of single words"),
        ({"text": [LONG, 7]}, None, "found a list of int"),
        ({"messages": str(MESSAGES)}, None, "broken JSON"),
        (["On mills", LONG], None, "found list.*orient='records'"),
    ],
)
def test_a_column_that_is_not_understood_is_named(tmp_path, row, column, message):
    with pytest.raises(HropeError, match=f"a.jsonl, line 1: .*{message}"):
        read(write_lines(tmp_path / "a.jsonl", [row, row]), column=column)


def test_a_usual_name_beside_a_larger_list_is_not_taken_in_silence(tmp_path):
    path, notes = write_lines(tmp_path / "a.jsonl", [{"text": "It fell.", "replies": [{"says": LONG}]}]), Notes()
    assert read(path, notes) == [[["It fell."]]] and "replies.says" in notes.warnings[0]


def test_a_saved_data_set_keeps_its_splits_and_leaves_out_its_caches(tmp_path):
    texts = {split: [f"One of {split}.", f"Two of {split}."] for split in ("train", "test", "unlabelled")}
    saved = datasets.DatasetDict({split: datasets.Dataset.from_dict({"text": own}) for split, own in texts.items()})
    saved.save_to_disk(folder := tmp_path / "saved")
    saved["train"].save_to_disk(folder / "train", num_shards=2)  # the earlier shard stays
    datasets.load_from_disk(folder).map(lambda row: {"text": row["text"].upper()})
    assert len(list(folder.glob("train/*.arrow"))) > 2
    files = {str(file.relative_to(tmp_path)): file.read_bytes() for file in folder.rglob("*.*")}
    for path in (folder, write(tmp_path, {"a.zip": zipped(files)}) / "a.zip"):
        found = [(raw.split, raw.text) for raw in sources.read(CorpusSettings(path=str(path)), Notes())]
        assert found == [(split, text) for split in ("test", "train") for text in texts[split]]
    assert read(folder / "train") == [[[text]] for text in texts["train"]]
    assert list(with_each_corpus([f"corpora={folder}"])) == ["corpus=text", f"corpora={quoted(str(folder))}"]


def test_a_zip_file_is_read_like_its_folder_and_not_again_beside_it(tmp_path):
    pages = {"mills/a.txt": LONG, "mills/old/é.md": "It fell."}
    junk = {"mills/": "", "__MACOSX/mills/._a.txt": "\0\5", "mills/.DS_Store": "\0", "../out.txt": "No.", "a.png": "\0"}
    expected = [[CUT], [["It fell."]]]
    assert read(write(tmp_path, {"a.zip": zipped(pages | junk)})) == read(write(tmp_path, pages)) == expected
    assert read(write(tmp_path, {"z.ZIP": zipped({"more\\b.txt": "It is gone."})})) == [*expected, [["It is gone."]]]


RUST = "// Add them. Twice\nfn sum(v: &[i32]) -> i32 {\n\tv.iter()\n\t\t.sum()\n}\n\n\nconst N: i32 = 2;\n"
RUST_LINES = [
    ["// Add them. Twice", "fn sum(v: &[i32]) -> i32 {", "\tv.iter()", "\t\t.sum()", "}"],
    ["const N: i32 = 2;"],
]
SHELL, SHELL_LINES = "cd build\n  make all\n", [["cd build", "  make all"]]  # its lines alone do not show what it is
WRAPPED = LONG.replace("the ", "the\n") + "\n\nIt fell."
PROSE = [CUT, ["It fell."]]


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([{"text": RUST}, {"text": SHELL}], [RUST_LINES, SHELL_LINES]),
        ([{"text": RUST}, {"text": WRAPPED}, {"text": WRAPPED}], [RUST_LINES, PROSE, PROSE]),
        ([{"file_name": "go.SH", "content": SHELL}, {"file_name": "a.pl", "content": WRAPPED}], [SHELL_LINES, PROSE]),
        ([{"lang": "Shell", "content": SHELL}], [SHELL_LINES]),
        ([{"code": SHELL}], [SHELL_LINES]),
        ([{"text": RUST.splitlines(keepends=True)}], [RUST_LINES]),
    ],
)
def test_code_in_rows_keeps_its_lines_and_indentation(tmp_path, rows, expected):
    assert read(write_lines(tmp_path / "a.jsonl", rows)) == expected


def test_sql_in_lower_case_is_code(tmp_path):
    lines = ["-- the mills that still grind", "select name, river", "from mills", "where ruined = 0;"]
    assert read(write_lines(tmp_path / "a.jsonl", [{"text": "\n".join(lines)}])) == [[lines]]


def test_code_in_files_keeps_its_lines_and_indentation(tmp_path):
    files = {"a.rs": RUST.replace("\n", "\r\n"), "b.txt": RUST, "package.json": '{"name": "a"}', "test/Makefile": SHELL}
    assert read(write(tmp_path, files | {"train/c.sh": SHELL})) == [RUST_LINES] * 2 + [SHELL_LINES] * 2
    assert read(write(tmp_path, {"a.unknown": RUST}) / "a.unknown") == [RUST_LINES]
    assert read(write(tmp_path / "rare", {"a.odin": SHELL, "README.md": LONG}), layout="code") == [SHELL_LINES]
    assert read(write(tmp_path, {"news.pl": WRAPPED}) / "news.pl") == [PROSE]


@pytest.mark.parametrize("files", [{"a.txt": WRAPPED, "b.txt": WRAPPED}, {"a.jsonl": f"{json.dumps(WRAPPED)}\n" * 2}])
def test_a_script_beside_a_corpus_is_no_part_of_it(tmp_path, files):
    notes = Notes()
    assert read(write(tmp_path, files | {"fetch.sh": SHELL}), notes) == [PROSE] * 2 and "fetch.sh" in notes.warnings[0]


@pytest.mark.parametrize("row", [{"messages": MESSAGES}, {"text": RUST}, {"text": [GIVEN, CUT]}])
def test_new_text_is_cut_as_the_corpus_was(tmp_path, row):
    store = build(write_lines(tmp_path / "a.jsonl", [row]))
    stored = store.split("train").document(0)
    tokens, encoder = stored.tokens.tolist(), store.encoder
    text = encoder.tokenizer.decode(tokens)
    for new in (encoder.encode_text(text, store.info.layout), encoder.structure_of(tokens, text, store.info.layout)):
        assert new.tokens.tolist() == tokens and new.sentence_starts.tolist() == stored.sentence_starts.tolist()
        assert new.paragraph_starts.tolist() == stored.paragraph_starts.tolist() != [0]


RUSSIAN = "Мельница стояла у плотины.\n\nОна молола рожь.\n\nПотом она сгорела.\n".encode()


@pytest.mark.parametrize(
    ("content", "settings", "line"),
    [
        (RUSSIAN[:55] + b"\xff" + RUSSIAN[56:], {}, 3),
        (RUSSIAN[:55] + RUSSIAN[56:], {"encoding": "cp1251"}, 3),
        (RUSSIAN + bytes(range(128, 256)), {}, 6),
        (RUSSIAN * 200 + "Мельница".encode("cp1251"), {}, 1001),
        ("A café.\nA caf".encode() + b"\xc3.", {}, 2),
        ("磨坊在河边。\n它后来烧毁了。".encode()[:-5] + b".", {}, 2),
        ("磨坊在河边。它后来烧毁了。".encode()[:-5] + b".", {}, 1),
    ],
    ids=range(7),
)
def test_damaged_utf8_is_refused_at_its_line(tmp_path, content, settings, line):
    with pytest.raises(HropeError, match=f"a.txt, line {line}: not valid utf-8"):
        read(write(tmp_path, {"a.txt": content}), **settings)


CUES = "1\n00:00:04,000 --> 00:00:06,500\nThe mill is on fire!\n"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.srt", CUES, "subtitles"),
        ("a.txt", CUES.encode("utf-16"), "a.txt looks like subtitles"),
        ("a.txt", "WEBVTT - film\n\n00:04.000 --> 00:06.500\nFire!\n", "looks like subtitles"),
        (
            "a.txt",
            'Mills\r\nn\tstory\r\n1\t"It stood.\nIt fell."\r\n2\tIt burned.\r\n'.encode("utf-16"),
            r"table.*\.tsv",
        ),
        ("a.txt", "It stood.\tgood\nIt fell.\tbad\n", r"table.*\.tsv"),
        ("a.txt", "n;story\n1;It stood, at first.\n", r"table.*\.csv"),
        ("dump", '<mediawiki xml:lang="en">\n  <page>\n    <title>Mill</title>', "a wiki's XML.*wikiextractor"),
        ("a.txt", "<DOC>\n<DOCNO>7</DOCNO>\n<TEXT>It fell.</TEXT>\n</DOC>", "XML"),
        ("a.xml", '<?xml version="1.0"?>\n<story>It fell.</story>', "XML"),
        ("a.ipynb", json.dumps({"cells": [{"source": ["x = f(1)"]}]}, indent=1), "notebook.*pandoc -f ipynb"),
        ("rows", '// exported in May\n{"text": "It fell."}\n', r"JSON.*\.jsonl"),
        ("a.doc", r"{\rtf1\ansi It fell.\par}", "RTF"),
        ("a b.jsonl.zst", b"\x28\xb5\x2f\xfd\0\xa0\x19\0\0{}\n", "zstd -d --long=31 'a b.jsonl.zst'"),
        ("a.zip", zipped({"a.txt": LONG})[:-9], "Could not read a.zip"),
        ("a.zip", zipped({"a.txt": LONG}).replace(b"\x14\0\0\0\x08", b"\x14\0\1\0\x08"), "a.zip.*password"),
        ("a.zip", zipped({"a.txt": LONG}, zipfile.ZIP_BZIP2), "bzip2.*Unpack it"),
        ("a.arrow", b"\xff" * 30, "not a readable arrow file"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else value[:12],
)
def test_what_is_not_prose_gets_its_cause(tmp_path, name, content, message):
    write(tmp_path, {name: content})
    for path in (tmp_path, tmp_path / name):
        with pytest.raises(HropeError, match=message):
            read(path)


@pytest.mark.parametrize("form", ["\t{}\n", "1.\t{}\n", "Ann:\t{}\n", "Well,yes\n{}\n"])
def test_prose_with_tabs_or_commas_is_no_table(tmp_path, form):
    assert str(read(write(tmp_path, {"a.txt": form.format("It stood.") * 3}))).count("It stood.") == 3


def test_one_odd_file_among_many_gets_a_warning(tmp_path):
    notes, files = Notes(), {f"{number}.txt": WRAPPED for number in range(12)}
    assert len(read(write(tmp_path, files | {"film.txt": CUES}), notes)) == 13
    assert "film.txt was read as prose, but looks like subtitles" in notes.warnings[0]


@pytest.mark.parametrize("page_break", ["\f", "\n\f", "\n\n\f\n"])
def test_a_page_break_ends_no_sentence(tmp_path, page_break):
    notes = Notes()
    assert read(write(tmp_path, {"a.txt": WRAPPED.replace(" for ", f" for{page_break}")}), notes) == [PROSE]
    assert "page breaks" in notes.warnings[0]


def test_wikiextractors_folders_give_an_article_for_each_tag_or_row(tmp_path):
    articles = {"Mill": [LONG, LONG], "Weir": [LONG, "It fell."]}
    bodies = {title: "\n".join(paragraphs) for title, paragraphs in articles.items()}
    tagged = "".join(f'<doc id="1" title="{title}">\n{title}\n\n{body}\n\n</doc>\n' for title, body in bodies.items())
    rows = "".join(json.dumps({"title": title, "text": body}) + "\n" for title, body in bodies.items())
    files = {
        "AA/wiki_00": tagged,
        "AB/wiki_00": rows,
        "LICENSE": LONG,
        "README.md": LONG,
        "logo": b"\x89PNG" + bytes(999),
    }
    found = [document for document in read(write(tmp_path, files)) if document]
    assert found == [[["Mill"], CUT, CUT], [["Weir"], CUT, ["It fell."]], [CUT, CUT], [CUT, ["It fell."]]]


def test_unknown_extensions_give_splits_but_stay_out_of_a_corpus_of_known_files(tmp_path):
    write(tmp_path, {"mills.train": LONG, "mills.dev": "It fell."})
    found = {raw.split: raw.text for raw in sources.read(CorpusSettings(path=str(tmp_path)), Notes())}
    assert found == {"train": LONG, "validation": "It fell."}
    assert read(write(tmp_path, {"a.txt": WRAPPED})) == [PROSE]


@pytest.mark.parametrize(
    ("row", "column", "expected"),
    [
        ({"response": ANSWER, "context": "", "Instruction": TURNS[1][1], "category": "open_qa"}, None, CHAT[1:]),
        ({"answer": ANSWER, "question": TURNS[1][1], "system_prompt": "Be brief."}, None, CHAT),
        ({"prompt": MESSAGES[:2], "completion": MESSAGES[2:]}, None, CHAT),
        ({"instruction": "Why so?", "output": "It fell.", "text": LONG}, None, [CUT]),
        ({"body": LONG, "head": "On mills", "by": "A miller"}, "head, body", [["On mills"], CUT]),
        ({"rules": "Be brief.", "log": MESSAGES[1:]}, ["rules", "log"], CHAT),
        ({"text, cleaned": LONG, "text": "Not this."}, "text, cleaned", [CUT]),
    ],
)
def test_several_columns_become_a_paragraph_each(tmp_path, row, column, expected):
    write_lines(tmp_path / "a.jsonl", [row, row])
    pd.DataFrame([row]).to_parquet(tmp_path / "a.parquet")
    if all(isinstance(value, str) for value in row.values()):
        pd.DataFrame([row]).to_csv(tmp_path / "a.csv", index=False)
    assert read(tmp_path, column=column) == [expected] * (1 + len(list(tmp_path.iterdir())))


def test_several_columns_on_the_command_line_and_a_row_or_table_without_them(tmp_path):
    overrides = parse_arguments(["-m", "scale=tiny", "corpus=text", "corpus.column=[Frage, die Antwort]"]).overrides
    column = settings_of(*overrides).corpus.column
    path = write_lines(tmp_path / "a.jsonl", [{"Frage": "Why so?", "die Antwort": LONG}, {"die Antwort": LONG}])
    assert read(path, column=column) == [[["Why so?"], CUT], [CUT]]
    with pytest.raises(HropeError, match="no column 'Titel'"):
        read(path, column="Titel,Frage")
    with pytest.raises(HropeError, match="line 2: the column 'question' is missing"):
        read(write_lines(path, [{"question": "Why so?", "answer": LONG}, {"note": 1}]))


@pytest.mark.parametrize("limit", [50, 0.005])
@pytest.mark.parametrize("name", ["line", "row.jsonl"])
def test_one_long_line_is_cut_between_words_into_documents_of_one_source(tmp_path, name, limit):
    words = str(made_up_documents(12)).lower().translate(dict.fromkeys(map(ord, "[]',."))).split()
    line = " ".join(words)
    write(tmp_path, {name: line if name == "line" else json.dumps(line)})
    store = build(tmp_path, max_document_mb=limit if name == "line" else 2 * limit)
    splits = [store.split(split) for split in ("train", "validation", "test")]
    texts = [store.encoder.tokenizer.decode(s.document(n).tokens.tolist()) for s in splits for n in range(len(s))]
    assert sorted(" ".join(texts).split()) == sorted(words) and max(map(len, texts)) < 6000 < len(line) / 4
    assert len({origin["source"] for split in splits for origin in split.origins}) == 1
    assert "optimistic" in str(store.info.warnings)


def test_a_file_beyond_the_limit_is_cut_between_paragraphs(tmp_path):
    found = read(write(tmp_path, {"a.txt": f"{WRAPPED}\n\n" * 40}), max_document_mb=0.0005)
    assert len(found) > 5 and [paragraph for document in found for paragraph in document] == PROSE * 40


def test_json_in_front_of_markdown_or_in_one_page_of_a_crawl_stops_nothing(tmp_path):
    page = '{"title": "Mills"}\n\nIt fell.'
    files = {f"{number}.txt": WRAPPED for number in range(12)} | {"page.md": page, "page.txt": page}
    assert read(write(tmp_path, files))[12:] == [[['{"title": "Mills"}'], ["It fell."]]] * 2
