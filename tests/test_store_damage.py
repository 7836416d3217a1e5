"""Damage to a store, to a run's copy of it or to a stored measurement is mended or refused, and never used."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import hrope
from data_modules.store import Store
from helpers import ROOT, analyze, build, made_up_documents, settings_of, write_lines, write_prose
from hrope.core.errors import HropeError
from hrope.evaluation.measurement import _read_or_measure
from hrope.training.job import train


def flip(path, at=None):
    """Change one bit in place, and leave the file's size and modification time as they were."""
    data, before = bytearray(path.read_bytes()), path.stat()
    data[len(data) // 16 * 8 if at is None else at] ^= 1
    path.write_bytes(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def files(folder):
    return {file.relative_to(folder): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.fixture
def labelled(tmp_path):
    documents = made_up_documents(8, seed=tmp_path.name)
    rows = [{"paragraphs": d, "labels": {"section": [n // 3 for n in range(len(d))]}} for d in documents]
    return write_lines(tmp_path / "labelled.jsonl", rows)


@pytest.fixture(params=["1", "2"])
def released(request, tmp_path):
    return shutil.copytree(ROOT / "tests/formats" / request.param, tmp_path / "released")


def test_one_wrong_bit_or_a_lost_file_anywhere_in_a_given_store_is_refused(labelled, tmp_path):
    folder = shutil.copytree(build(labelled, source="segmented").folder, tmp_path / "store")
    whole = files(folder)
    assert len(whole) == 4 + 3 * 7
    for name, content in whole.items():
        for damage in (flip, lambda path: os.truncate(path, 7), Path.unlink):
            damage(folder / name)
            with pytest.raises(HropeError, match=r"is damaged|no store\.json|newer hrope"):
                build(None, store=str(folder))
            (folder / name).write_bytes(content)
    assert build(None, store=str(folder))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"layout": "blank_lines"', '"layout": "lines"'),
        ('"format_version": 3', '"format_version": 2'),
        ('"format_version": 3', '"format_version": 7'),
        ('"checksums"', '"checksumz"'),
        ('"validation": {', '"valid": {'),
    ],
)
def test_a_cached_store_whose_description_still_parses_is_built_again(tmp_path, old, new):
    path = write_prose(tmp_path / "a.jsonl", count=4, seed=new)
    info = build(path).folder / "store.json"
    whole = info.read_text()
    assert old in whole
    info.write_text(whole.replace(old, new))
    assert build(path).folder == info.parent and info.read_text() == whole


def test_a_cached_store_with_a_wrong_bit_is_built_again(labelled):
    folder = build(labelled, source="segmented").folder
    whole = files(folder)
    flip(folder / "train/label_section.bin")
    assert files(build(labelled, source="segmented").folder) == whole


def test_a_store_without_checksums_is_verified_by_its_fingerprint(released, labelled, tmp_path):
    further_axis = shutil.copytree(build(labelled, source="segmented").folder, tmp_path / "store")
    info = json.loads((further_axis / "store.json").read_text())
    (further_axis / "store.json").write_text(json.dumps(info | {"format_version": 2, "checksums": {}}))
    for folder in (released / "store", further_axis):
        for file in (*folder.glob("*/*.bin"), folder / "tokenizer.json"):
            assert build(None, store=str(folder))
            flip(file)
            with pytest.raises(HropeError, match="is damaged"):
                build(None, store=str(folder))
            flip(file)


def test_a_released_runs_copy_is_checked_as_far_as_it_can_be_and_keeps_its_splitter(released):
    (folder,) = (released / "finished").iterdir()
    whole = files(folder / "corpus")
    for file in folder.glob("corpus/*/*.bin"):
        content = file.read_bytes()
        file.write_bytes(content[: len(content) // 16 * 8].ljust(len(content), b"\0"))
        with pytest.raises(HropeError, match="is damaged"):
            hrope.load_run(folder)
        file.write_bytes(content)
    tokens = np.fromfile(folder / "corpus/test/tokens.bin", "<i4")
    tokens[:20] = tokens[:20][::-1].copy()  # only the whole store can show this
    tokens.tofile(folder / "corpus/test/tokens.bin")
    with pytest.raises(HropeError, match=r"test/tokens\.bin differs"):
        hrope.load_run(folder).use_corpus(Store(released / "store"))
    (released / "store/punkt.json").write_text("{}")
    Store(released / "store").copy_held_out(folder / "corpus")
    assert files(folder / "corpus") == whole


def test_a_runs_damaged_or_foreign_corpus_is_refused_until_its_command_restores_it(tiny, trained, tmp_path):
    folder = shutil.copytree(trained(), tmp_path / "runs" / trained().name)
    settings, whole = settings_of(*tiny, f"run_root={folder.parent}"), files(folder / "corpus")
    for name in ("validation/tokens.bin", "test/documents.jsonl", "punkt.json", "sketch.npz", None):
        if name:
            flip(folder / "corpus" / name)
        else:
            build(None, store=str(ROOT / "tests/formats/2/store")).copy_held_out(folder / "corpus")
        for use in (hrope.load_run, lambda run: analyze(run, "loss")):
            with pytest.raises(HropeError, match="training command restores it"):
                use(folder)
        assert train(settings).status == "skipped" and files(folder / "corpus") == whole


def test_no_wrong_bit_in_a_stored_measurement_changes_what_is_read(tmp_path, monkeypatch):
    arrays, path = {"loss": np.arange(6.0), "total_pairs": np.ones((2, 2))}, tmp_path / "0000.npz"
    _read_or_measure(path, lambda: arrays)
    whole = path.read_bytes()
    monkeypatch.setattr("hrope.evaluation.measurement._write", lambda *_: None)
    for at in range(len(whole)):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ (1, 64)[at % 2]]) + whole[at + 1 :])
        np.testing.assert_equal(_read_or_measure(path, lambda: arrays), arrays)
