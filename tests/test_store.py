import json
import os
import shutil
import signal
from collections import Counter
from itertools import islice

import numpy as np
import pytest

from data_modules.build.cache import store_key
from data_modules.settings import CorpusSettings
from data_modules.store import Store
from helpers import as_text, build, made_up_documents, settings_of, wait_for, write_lines, write_prose
from hrope.core.errors import HropeError
from hrope.core.processes import Pool
from hrope.report.corpus import pair_counts, print_sample
from hrope.training.job import train


def dumped(path, **settings):
    dump = path.with_name("dump.out")
    store = build(path, dump=dump, **settings)
    return store, [json.loads(line) for line in dump.read_text().splitlines()]


def test_splits_ignore_file_order_and_keep_duplicates_together(tmp_path):
    rows = [{"text": as_text(document[:2])} for document in made_up_documents(300)]
    rows += rows[:100]
    store, documents = dumped(write_lines(tmp_path / "a.jsonl", rows))
    assert build(write_lines(tmp_path / "b.jsonl", rows[::-1])).info.fingerprint == store.info.fingerprint
    distinct = {(str(row["paragraphs"]), row["split"]) for row in documents}
    assert Counter(split for _, split in distinct) == {"train": 180, "validation": 60, "test": 60}


def test_the_tokenizer_and_punkt_see_only_the_training_split(tmp_path):
    def fitted(held_out):
        (tmp_path / "train.txt").write_text(as_text(made_up_documents(1)[0]))
        (tmp_path / "test.txt").write_text(held_out)
        folder = build(tmp_path).folder
        return folder, [(folder / name).read_bytes() for name in ("tokenizer.json", "punkt.json")]

    (one, first), (other, second) = fitted("Plain."), fitted("Zzz. qq xyxyxy " * 200)
    assert one != other and first == second


@pytest.mark.parametrize("books", [2, 12])
def test_long_files_are_cut_at_paragraphs_and_split_by_source_where_there_are_enough(tmp_path, books):
    (tmp_path / "books").mkdir()
    paragraphs = []
    for number in range(books):
        book = [paragraph for document in made_up_documents(12, seed=number) for paragraph in document]
        (tmp_path / f"books/{number}.txt").write_text(as_text(book))
        paragraphs += map(" ".join, book)
    store, documents = dumped(tmp_path / "books")
    assert sorted("".join(p).strip() for row in documents for p in row["paragraphs"]) == sorted(paragraphs)
    assert len(documents) > 8 * books and {row["source"] for row in documents} == {f"{n}.txt" for n in range(books)}
    straddling = len({(row["source"], row["split"]) for row in documents}) > books
    assert straddling == (books == 2) == any("optimistic" in warning for warning in store.info.warnings)


@pytest.mark.parametrize(
    "options", [{}, {"headings": "attach"}, {"separators": "drop", "headings": "drop"}, {"max_tokens": 3000}]
)
def test_dump_and_reload_give_the_same_store(tmp_path, options):
    (tmp_path / "in").mkdir()
    for number, document in enumerate(made_up_documents(12)):
        (tmp_path / f"in/{number}.md").write_text(
            f'# Head\n\n{as_text(document)}\n\n## 二\n好。走！ (Yes.)"No?!x\n```\na\n\n b\n```'
        )
        (tmp_path / f"in/{number}.py").write_text(f"def f():\n    return {number}\n\n    # end\n")
    first, _ = dumped(tmp_path / "in", **options)
    again = build(tmp_path / "dump.out", source="segmented", **options)
    assert again.folder != first.folder and again.info.fingerprint == first.info.fingerprint
    for file in first.folder.glob("*/*"):
        assert file.read_bytes() == (again.folder / file.relative_to(first.folder)).read_bytes()


def test_the_key_follows_content_and_settings_but_not_the_place(tmp_path):
    path = write_prose(tmp_path / "a.jsonl", count=8)
    first = build(path)
    (tmp_path / "elsewhere").mkdir()
    assert build(shutil.copy(path, tmp_path / "elsewhere")).folder == first.folder
    assert build(path, vocab_size=301).folder != first.folder
    before = path.stat()
    path.write_text(path.read_text().replace("ba", "bo", 1))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert build(path).info.fingerprint != first.info.fingerprint


def test_a_damaged_or_newer_store_is_refused(prose, tmp_path):
    folder = shutil.copytree(build(prose).folder, tmp_path / "store")
    os.truncate(folder / "train/tokens.bin", 100)
    with pytest.raises(HropeError, match=r"damaged: train/tokens\.bin"):
        Store(folder).split("train")
    (folder / "store.json").write_text('{"format_version": 99}')
    with pytest.raises(HropeError, match="newer hrope"):
        Store(folder)


def test_each_python_version_has_a_store_of_its_own(prose, monkeypatch):
    settings = CorpusSettings(path=str(prose))
    ours = store_key(settings)
    monkeypatch.setattr("sys.version_info", (3, 99, 0))
    assert store_key(settings) != ours


@pytest.mark.parametrize(
    ("path", "dump"),
    [
        ("in/a.jsonl", "in/a.jsonl"),
        ("in/a.jsonl", "link.jsonl"),
        ("in", "in/new/dump.jsonl"),
        ("in/*.jsonl", "in/dump.jsonl"),
        ("in/**/*.jsonl", "in/new/dump.jsonl"),
    ],
)
def test_a_dump_neither_replaces_nor_joins_its_input(tmp_path, path, dump):
    (tmp_path / "in").mkdir()
    before = write_prose(tmp_path / "in/a.jsonl", count=4).read_bytes()
    (tmp_path / "link.jsonl").symlink_to("in/a.jsonl")
    with pytest.raises(HropeError, match="dump="):
        build(tmp_path / path, dump=tmp_path / dump)
    assert [file.read_bytes() for file in (tmp_path / "in").rglob("*")] == [before]
    assert build(tmp_path / "in/*.jsonl", dump=tmp_path / "in/dump.out")


def test_long_names_work_as_far_as_the_file_system_takes_them(prose, tiny, tmp_path):
    name = "語" * 80
    assert build(prose, name=name, dump=tmp_path / name)
    settings = settings_of(
        *tiny, f"run_root={tmp_path}", *(f"{key}='{name}'" for key in ("tag", "corpus.name", "model.name"))
    )
    assert train(settings).status == "finished"
    with pytest.raises(HropeError, match=r"Could not write .*語.*shorter name"):
        build(prose, dump=tmp_path / (name * 2))


@pytest.mark.parametrize("size", [0, 1])
def test_a_pool_keeps_the_order_and_reads_little_ahead(size):
    items = iter(range(-100, 0))
    with Pool(size) as pool:
        assert list(islice(pool.map(abs, items), 5)) == [100, 99, 98, 97, 96] and len(list(items)) > 90
        assert (pool.submit(os.getpid)() == os.getpid()) == (size == 0)


def small_batches():
    from data_modules.build import builder

    builder._BATCH_CHARS = 10_000  # so that a small corpus starts the workers, and they get many batches


def test_parallel_jobs_build_once_and_a_killed_build_is_never_read(cli, tmp_path):
    path = write_prose(tmp_path / "a.jsonl", count=60)
    arguments = "prepare", "corpus=text", f"corpus.path={path}", "scale=tiny", "cache_dir=cache", "corpus.workers=2"
    killed = cli(*arguments, before=small_batches)
    wait_for(lambda: len(killed.living()) > 2)
    os.kill(killed.pid, signal.SIGKILL)
    wait_for(lambda: not killed.living())
    assert not list(tmp_path.glob("cache/stores/text-*")) and list(tmp_path.glob("cache/stores/.*.partial"))
    outputs = [command.succeeded() for command in [cli(*arguments, before=small_batches) for _ in range(2)]]
    assert sum("Preparing the corpus" in output for output in outputs) == 1
    (folder,) = (path for path in (tmp_path / "cache/stores").iterdir() if path.is_dir())
    assert Store(folder).info.fingerprint == build(path, vocab_size=512, max_tokens=200_000).info.fingerprint


def test_prepare_shows_counts_segments_and_whether_a_well_is_possible(cli, prose, tmp_path):
    output = cli("prepare", "corpus=text", f"corpus.path={prose}", "scale=tiny", "dump=é [1].jsonl").succeeded()
    assert "paragraphs a window of 256" in output and "corpus.layout=blank_lines" in output and "¶" in output
    assert "Warning" not in output and len((tmp_path / "é [1].jsonl").read_text().splitlines()) == 250
    write_lines(
        tmp_path / "flat.jsonl", [{"split": "test", "paragraphs": [[f"[bold]{n}\x1b[2J " * 30]]} for n in range(70)]
    )
    output = cli("prepare", "corpus=segmented", "corpus.path=flat.jsonl", "scale=tiny").succeeded()
    assert "cannot support a well" in output and "no training split" in output
    assert "[bold]" in output and "\x1b" not in output


@pytest.mark.parametrize("words, end", [(5, "word|"), (900, "...")])
def test_the_sample_marks_no_sentence_end_where_it_is_cut_short(tmp_path, capsys, words, end):
    documents = [{"paragraphs": [[f"{n}" + " word" * words]]} for n in range(250)]
    write_lines(tmp_path / "sentences.jsonl", documents)
    print_sample(build(tmp_path / "sentences.jsonl", source="segmented"))
    sample = capsys.readouterr().out.split("¶")[-1].strip()
    assert sample.endswith(end) and sample.count("|") == end.count("|")


def test_pair_counts_equal_a_loop():
    labels = np.cumsum(np.random.default_rng(0).random(60) < 0.15)
    expected = np.zeros((20, 64))
    for i in range(60):
        for j in range(i):
            expected[labels[i] - labels[j], i - j] += 1
    assert np.array_equal(pair_counts(labels, 64, 3), expected[:4])
