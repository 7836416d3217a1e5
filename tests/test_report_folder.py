"""The folder that `out=` names: what is replaced there, and what is kept."""

import errno
import hashlib
import json
import shutil
from pathlib import Path

import pytest

import hrope
from hrope.report.outputs import replace_files

FIRST = {"results.csv": b"1", "report.html": b"1", "figures/well.pdf": b"1", "tables/a.tex": b"1", "tables/b.tex": b"1"}
SECOND = {"results.csv": b"2", "report.html": b"2", "tables/a.tex": b"2"}


def contents(folder):
    return {f.relative_to(folder).as_posix(): f.read_bytes() for f in folder.rglob("[!.]*") if f.is_file()}


def test_a_second_report_replaces_the_first_but_loses_no_edit(tmp_path):
    (tmp_path / "report.html").write_bytes(b"mine")
    replace_files(tmp_path, FIRST)
    for name in ("tables/a.tex", "tables/b.tex", "figures/other.pdf"):
        (tmp_path / name).write_bytes(b"edited")
    replace_files(tmp_path, SECOND)
    edited = dict.fromkeys(("kept-2/tables/a.tex", "tables/b.tex", "figures/other.pdf"), b"edited")
    assert contents(tmp_path) == SECOND | edited | {"kept-1/report.html": b"mine"}
    replace_files(tmp_path, SECOND)
    assert not (tmp_path / "kept-3").exists()


@pytest.mark.parametrize("index", [["results.csv"], {"../beside": hashlib.sha256(b"mine").hexdigest()}])
def test_an_index_that_is_not_ours_costs_no_file(tmp_path, index):
    replace_files(out := tmp_path / "out", SECOND)
    (tmp_path / "beside").write_bytes(b"mine")
    (out / ".written.json").write_text(json.dumps(index))
    replace_files(out, FIRST)
    assert contents(out) == FIRST | {f"kept-1/{name}": b"2" for name in SECOND} and (tmp_path / "beside").exists()


@pytest.mark.parametrize(("owner", "step"), [(Path, "write_bytes"), (shutil, "move")])
def test_a_failed_write_never_mixes_two_reports_and_leaves_nothing_for_good(tmp_path, monkeypatch, owner, step):
    replace_files(tmp_path, FIRST)
    works, calls = getattr(owner, step), []

    def fails_later(*arguments):
        if len(calls) == 2:
            raise OSError(errno.ENOSPC, "No space left")
        calls.append(works(*arguments))

    with monkeypatch.context() as patch, pytest.raises(hrope.HropeError, match="Free some disk space"):
        patch.setattr(owner, step, fails_later)
        replace_files(tmp_path, SECOND)
    assert contents(tmp_path) in (FIRST, {"results.csv": b"2", "report.html": b"2"})
    replace_files(tmp_path, {"results.csv": b"3"})
    assert contents(tmp_path) == {"results.csv": b"3"}
