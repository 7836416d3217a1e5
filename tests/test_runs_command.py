"""hrope-runs, and the held-out text that runs share."""

import json
import os
import shutil
import subprocess
import sys
from datetime import datetime
from pathlib import Path

import pytest
from filelock import FileLock
from matplotlib.figure import Figure

import hrope
from helpers import ROOT, analyze, manifest, metrics, settings_of, values
from hrope.cli.folders import runs
from hrope.runs import listing
from hrope.training.job import train

TOKENS = "corpus/test/tokens.bin"


@pytest.fixture
def copy(trained, tmp_path):
    """A private copy of a run, with these entries of run.json changed."""

    def make(name, *overrides, **changes):
        folder = shutil.copytree(trained(*overrides), tmp_path / name, ignore=shutil.ignore_patterns("measurements"))
        (folder / "run.json").write_text(json.dumps(manifest(folder) | changes))
        return folder

    return make


@pytest.fixture
def listed(tmp_path, capsys):
    def by_name(*options):
        capsys.readouterr()
        assert runs.__wrapped__([str(tmp_path), "json=true", *options]) == 0
        return {Path(record["folder"]).name: record for record in json.loads(capsys.readouterr().out)}

    return by_name


def flip(path):
    with path.open("r+b") as file:
        file.seek(-9, os.SEEK_END)
        byte = file.read(1)[0]
        file.seek(-9, os.SEEK_END)
        file.write(bytes([byte ^ 1]))


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file() and file.name != ".lock"}


def test_runs_of_every_format_are_listed_without_torch(copy, tmp_path):
    first = copy("first")
    for number in range(13):
        (folder := tmp_path / f"run-{number}").mkdir()
        for name in ("run.json", "last.safetensors", "corpus"):
            (folder / name).symlink_to(first / name)
    released = [*ROOT.glob("tests/formats/*/finished"), ROOT / "tests/formats/3/task"]
    (copy("broken") / "run.json").write_text("{")
    script = "import sys; sys.modules['torch'] = None; from hrope.cli.folders import runs; runs()"
    result = subprocess.run([sys.executable, "-c", script, tmp_path, *released], capture_output=True, text=True)
    assert result.returncode == 0 and result.stdout.startswith("20 runs"), result.stderr
    assert result.stdout.count(" finished ") == 19
    assert result.stdout.count(f"{tmp_path / 'broken' / 'run.json'} is damaged") == 1


def test_each_state_and_each_kind_of_damage_is_shown(copy, listed, monkeypatch):
    copy("killed", status="running", step=2)
    copy("interrupted", status="interrupted")
    flip(copy("weights") / "last.safetensors")
    flip(copy("text") / TOKENS)
    os.truncate(copy("short") / "best.safetensors", 999)
    (copy("lost") / "run.json").unlink()
    whole = copy("finished")
    with FileLock(copy("running", status="running") / ".lock"):
        records = listed()
    assert {name: record["status"] for name, record in records.items()} == {
        **{name: name for name in ("killed", "interrupted", "finished", "running")},
        **dict.fromkeys(("weights", "text", "short", "lost"), "damaged"),
    }
    assert records["finished"]["validation_loss"] == manifest(whole)["last_validation_loss"]
    assert records["finished"]["own_bytes"] == sum(map(len, contents(whole).values()))
    assert (records["killed"]["step"], records["killed"]["steps"]) == (2, 4)
    monkeypatch.setattr(listing, "VERIFIED_BYTES", 0)  # as for large runs
    quick = listed()
    assert not quick["weights"]["verified"] and quick["short"]["status"] == "damaged"
    assert listed("verify=true")["weights"]["status"] == "damaged"
    before = contents(Path(quick["weights"]["folder"]))
    assert "resume.pt" not in listed("clean=true")["weights"]["removed"]  # the only whole copy of its weights
    assert contents(Path(quick["weights"]["folder"])) == before


def test_only_the_settings_that_no_name_explains_are_differences(copy, listed, tmp_path, capsys, monkeypatch):
    copy("[red]ours\x1b")
    config = manifest(control := copy("control", "model=random_axial"))["config"]
    config["optim"]["lr"] = 0.25
    (control / "run.json").write_text(json.dumps(manifest(control) | {"config": config}))
    assert [record["differences"] for record in listed().values()] == [{"optim.lr": 0.005}, {"optim.lr": 0.25}]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "120")
    runs.__wrapped__(["."])
    table = capsys.readouterr().out
    assert "model=random_axial optim.lr=0.25" in table and "[red]ours\\x1b" in table
    for word, message in (("clen=true", "Did you mean 'clean'"), ("--json", "json=true"), ("", "Cannot read")):
        with pytest.raises(hrope.HropeError, match=message):
            runs.__wrapped__([str(tmp_path), word])


def test_runs_are_filtered_sorted_dated_and_plotted_within_a_terminal(copy, listed, tmp_path, capsys, monkeypatch):
    copy("a", last_validation_loss=3.0)
    copy("b" * 150, "model=random_axial", last_validation_loss=1.0)
    copy("c", "optim.lr=0.001", status="running", last_validation_loss=None)
    os.utime(copy("d", "seed=1", last_validation_loss=2.0) / "run.json", (0, datetime(2020, 2, 3, 4, 5).timestamp()))

    def names(*options):
        return "".join(name[0] for name in listed(*options))

    assert names("model=hierarchical", "status=finished") == "ad" and names("seed=1,2") == "d"
    assert names("optim.lr=1e-3") == "c" and names("model.qk_norm=false") == "abcd" and names("model=rope") == ""
    assert names("sort=validation_loss") == "bdac" and names("sort=-validation_loss") == "adbc"
    assert names("sort=date")[0] == "d" and listed()["d"]["date"] == "2020-02-03 04:05:00"
    for word, message in (("modl=rope", "'model'"), ("sort=validation_los", "'validation_loss'"), ("plot=a", "plot")):
        with pytest.raises(hrope.HropeError, match=message):
            listed(word)

    figures = []
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: figures.append(figure))
    runs.__wrapped__([str(tmp_path), "status=killed,finished", f"plot={tmp_path}/curves.png"])
    table = capsys.readouterr().out
    assert max(map(len, table.splitlines())) <= 80 and "2020-02-03" in table
    drawn = sorted(line.get_ydata().tolist() for line in figures[0].axes[0].lines)
    assert drawn == sorted(metrics(folder)["train_loss"].tolist() for folder in tmp_path.glob("*/"))


def test_cleaning_removes_only_finished_runs_checkpoints_and_they_still_work(copy, listed, tiny, trained, tmp_path):
    ours, other, busy = copy(trained().name), copy("other", "model=random_axial"), copy("busy/run")
    unfinished, old = copy("unfinished/a", status="interrupted"), tmp_path / "old"
    shutil.copytree(next(ROOT.glob("tests/formats/2/finished/*")), old)
    for name in ("snapshots/notes.txt", "checkpoints/resume.pt", "measurements/a/.0000.npz.1.partial", "mine.pt"):
        (ours / name).parent.mkdir(exist_ok=True, parents=True)
        (ours / name).write_text("mine")
    (tmp_path / "foreign").mkdir()
    for name in ("run.json", "resume.pt"):
        (tmp_path / "foreign" / name).write_text("{}")
    loss = values(analyze(ours, "loss"), "loss")
    before, inodes = contents(tmp_path), [file.stat().st_ino for file in contents(unfinished)]
    with FileLock(busy / ".lock"):
        records = listed("clean=true")
    gone = {ours / "resume.pt", other / "resume.pt"}
    assert contents(tmp_path) == {file: data for file, data in before.items() if file not in gone}
    assert [file.stat().st_ino for file in contents(unfinished)] == inodes
    assert (unfinished / TOKENS).stat().st_nlink == 1 and (ours / TOKENS).samefile(other / TOKENS)
    on_disk = sum({file.stat().st_ino: len(data) for file, data in contents(tmp_path).items()}.values())
    freed = sum(size for record in records.values() for size in record["removed"].values())
    assert freed == sum(map(len, before.values())) - on_disk
    shutil.rmtree(ours / "measurements")
    assert values(analyze(ours, "loss"), "loss") == loss
    assert train(settings_of(*tiny, f"run_root={tmp_path}")).status == "skipped"


def test_runs_share_their_held_out_text_and_none_can_spoil_another_unnoticed(copy, listed, tiny, trained, tmp_path):
    first, settings = copy(trained().name), settings_of(*tiny, f"run_root={tmp_path}", "seed=1")
    second = Path(train(settings).detail)
    assert (first / TOKENS).samefile(second / TOKENS) and (first / TOKENS).stat().st_nlink == 2  # and not the cache's
    held_out = {file: data for file, data in contents(second / "corpus").items() if file.name != "store.json"}
    assert listed()[second.name]["shared_bytes"] == sum(map(len, held_out.values()))
    moved = shutil.copytree(second, tmp_path / "elsewhere/run")
    flip(first / TOKENS)
    with pytest.raises(hrope.HropeError, match="does not match its checksum"):
        hrope.load_run(second)
    assert train(settings).status == "skipped" and listed("clean=true")[first.name]["status"] == "damaged"
    shutil.rmtree(first)
    for folder in (second, moved):
        assert (hrope.load_run(folder).folder / TOKENS).read_bytes() == held_out[second / TOKENS]


def test_cleaning_follows_no_link_out_of_a_run(copy, listed, tmp_path, tmp_path_factory):
    folders, outside = [copy(name) for name in "abc"], tmp_path_factory.mktemp("outside")
    for folder in folders[:2]:
        shutil.move(folder / "corpus", outside / folder.name)
        (folder / "corpus").symlink_to(outside / folder.name)
    before = {file: file.stat().st_ino for file in outside.rglob("*") if file.is_file()}
    assert all("resume.pt" in record["removed"] for record in listed("clean=true").values())
    assert all((file.stat().st_ino, file.stat().st_nlink) == (inode, 1) for file, inode in before.items())


def test_a_status_comes_from_what_the_manifest_records_and_not_from_words(copy, listed):
    words = {"status": "failed", "error": "My data were no longer finite"}
    copy("failed", **words)
    copy("diverged", status="failed", has_diverged=True)
    copy("diverged in format 3", **words, format_version=3)
    copy("damaged", "encoding=test_masks.Uneven", code={})
    assert all(record["status"] == name.split()[0] for name, record in listed().items())
