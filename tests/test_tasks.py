"""Tasks: the generators against solvers that read only the tokens, the loss, the analysis and the errors."""

import pickle
import random
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from test_explorer import printed_url

import hrope
from benchmarks.browser import CHROMIUM, open_page, settle
from data_modules.tasks import TASKS
from data_modules.tasks.examples import TaskExamples, draw_examples, step_examples
from helpers import ROOT, callbacks, manifest, metrics, settings_of, stop_at, weights
from hrope.explorer.views import Explorer, Query
from hrope.runs.folder import read_manifest
from hrope.stats.intervals import Estimate, as_share
from hrope.training.job import train
from mock_gpu import mock_gpu

SMALL = "scale=task", "logger=none", "model.width=16", "model.layers=1", "steps=4", "batch_size=8", "log_every=1"
TRAINED = "steps=40", "optim.lr=0.03", "optim.warmup_steps=5", "validation_windows=null"
QUICK = {"bootstrap_draws": 20, "workers": 1}


def solve_copy(text):
    return text.split("|")[1]


def solve_table(text):
    return text.split("|")[-3]


def solve_address(text):
    body, questions = text.split("?")
    return "".join(body.split("|")[-int(back)][0] for back in questions[::2])


def solve_flip_flop(text):
    return "".join(text[text.rindex("w", 0, read.start()) + 1] for read in re.finditer("r", text))


def solve_count(text):
    answers = ""
    for ask in re.finditer("[xy]", text):
        name = "ab"["xy".index(ask[0])]
        answers += str(text[: ask.start()].rpartition(name.upper())[2].count(name))
    return answers


def solve_recall(text):
    body, questions = text.split("?")
    return "".join(body.rpartition(key)[2][0] for key in questions[::2])


PARAGRAPH_MARKS = {"flip_flop": "[wri]", "address": "[|?]", "count": "[AB]", "recall": r"[a-p](?=.*\?)|\?"}


@pytest.mark.parametrize("task", TASKS)
def test_a_solver_that_reads_only_the_tokens_gives_every_answer(task):
    examples, lengths = draw_examples(task), []
    for of_size in examples.examples["test"].values():
        for example in of_size:
            text = "".join(map(chr, example.tokens))
            hidden = "".join("_" if at in example.answers else letter for at, letter in enumerate(text))
            assert globals()[f"solve_{task}"](hidden) == "".join(text[at] for at in example.answers)
            marks = PARAGRAPH_MARKS.get(task, r"\|")
            assert [mark.start() for mark in re.finditer(marks, text)] == example.starts.tolist()
        lengths.append(np.mean(list(map(len, of_size))))
    assert 1.3 * lengths[0] < lengths[1] < lengths[2] / 1.3


def test_the_manual_shows_an_example_that_each_solver_accepts():
    shown = dict(re.findall(r"^(\w+) +(\S+) +\S+$", page := (ROOT / "docs/tasks.md").read_text(), re.M))
    answers = dict(re.findall(r"^(\w+) +\S+ +(\S+)$", page, re.M))
    assert {task: globals()[f"solve_{task}"](shown[task]) for task in TASKS} == {task: answers[task] for task in TASKS}
    assert (ROOT / "examples/extension/my_tasks.py").read_text().partition("\n\n\n")[2] in page


def test_arms_see_the_same_examples_and_no_held_out_one():
    def batches(*overrides):
        return list(hrope.build("task=table", "steps=3", *overrides)[1].train_dataloader())

    true, control, other = batches("model=rope_2d"), batches("model=random_rope_2d"), batches("seed=1")
    assert all(torch.equal(a.tokens, b.tokens) and not torch.equal(a.coords, b.coords) for a, b in zip(true, control))  # noqa: B905
    assert not torch.equal(true[0].tokens, true[1].tokens) and not torch.equal(true[0].tokens, other[0].tokens)
    starts = (true[0].tokens == ord("|")).cumsum(dim=1) - 1
    assert torch.equal(true[0].coords[..., 0], starts) and not control[0].coords[..., 1].any()
    fixed = draw_examples("table").examples
    held_out = [example.as_bytes() for split in ("validation", "test") for example in fixed[split][1]]
    seen = {example.as_bytes() for step in range(20) for example in step_examples("table", 0, step, 32, 99)}
    assert len(set(held_out)) == 1000 and not seen & set(held_out)


@pytest.fixture(scope="module")
def on_task(tmp_path_factory):
    root = tmp_path_factory.mktemp("tasks")
    return lambda *overrides: Path(train(settings_of(*SMALL, f"run_root={root}", *overrides)).detail)


def test_the_loss_is_the_mean_over_the_steps_answers_for_any_micro_batch_and_devices(on_task, cli):
    options = "task=flip_flop", "model=random_axial", "validation_windows=7", "trainer.precision=32-true"
    whole = on_task(*options)
    module, data = hrope.build(*SMALL[2:-1], *options)
    batch = next(iter(data.train_dataloader()))
    logits, is_read = module(batch.tokens, batch.coords), batch.tokens == ord("r")
    assert len(set(is_read.sum(dim=1).tolist())) > 2
    expected = torch.nn.functional.cross_entropy(logits[is_read], batch.tokens.roll(-1, 1)[is_read])
    assert metrics(whole)["train_loss"][0] == pytest.approx(expected.item(), rel=1e-5)
    cli("train", *SMALL, *options, "trainer.devices=2", "micro_batch_size=2", "trainer.accelerator=cpu").succeeded()
    columns = ["train_loss", "grad_norm", "val_loss", "val_accuracy", "val_exact_match"]
    for other in (on_task(*options, "micro_batch_size=1", "tag=single"), *cli.runs()):
        np.testing.assert_allclose(metrics(other)[columns], metrics(whole)[columns], rtol=1e-5)


def test_it_resumes_to_the_same_bits_and_restores_its_examples(on_task, tmp_path):
    options = "task=count", "model=random_rope_2d", "micro_batch_size=4", "model.dropout=0.1"
    settings = settings_of(*SMALL, *options, f"run_root={tmp_path}", callbacks(stop_at(2)))
    assert [train(settings).status for _ in range(2)] == ["interrupted", "finished"]
    (folder,) = tmp_path.iterdir()
    torch.testing.assert_close(weights(folder), weights(on_task(*options)), atol=0, rtol=0)
    shutil.copy(on_task("task=copy") / "examples.zlib", folder)
    with pytest.raises(hrope.HropeError, match="missing or damaged"):
        hrope.load_run(folder)
    assert train(settings).status == "skipped" and hrope.load_run(folder).task == "count"


def noise(rng, size):
    return [rng.integers(4, size=4 * size).tolist() for _ in range(3)], range(1, 12 * size, 2)


def echo(rng, size):
    """Half of the answers repeat the token before them, and the others are noise."""
    tokens = rng.integers(8, size=(2 * size, 4))
    tokens[:, 1] = tokens[:, 0]
    return tokens.tolist(), range(1, 8 * size, 2)


def test_noise_stays_at_chance_and_a_planted_share_is_found(on_task):
    longer = (
        "steps=40",
        "optim.warmup_steps=5",
        "optim.lr=0.03",
        "batch_size=16",
        "log_every=20",
        "validation_windows=4",
    )
    runs = [
        on_task(f"task={__name__}.{task}", *longer, f"seed={seed}") for task in ("noise", "echo") for seed in range(5)
    ]
    table = hrope.analyze(runs, **QUICK).query("run == ''").set_index(["corpus", "quantity", "x"]).sort_index()
    for quantity in ("accuracy", "chance"):
        assert table.loc["noise", quantity]["value"].tolist() == pytest.approx([0.25] * 3, abs=0.025)
    assert set(table.loc["noise", "accuracy_minus_chance"]["verdict"]) == {"not significant"}
    four = hrope.analyze(runs[5:9], **QUICK).query("verdict != ''")
    assert set(four["verdict"]) == {"too little data"} and four["note"].str.contains("needs 5 seeds").all()
    assert table.loc["echo", "accuracy", 1]["value"] == pytest.approx((1 + 1 / 8) / 2, abs=0.03)
    assert table.loc["echo", "exact_match", 1]["value"] == pytest.approx(1 / 64, abs=0.015)
    assert table.loc["echo", "accuracy_minus_chance", 1]["verdict"] == "yes"
    assert set(table["model"]) == {"hierarchical"} and table["ci_low"].drop("accuracy_minus_chance", level=1).min() >= 0


def test_the_analysis_agrees_with_a_loop_with_the_validation_and_with_a_gpu(on_task):
    folder = on_task("task=copy", *TRAINED)
    run, table = hrope.load_run(folder), hrope.analyze(folder, split="validation", **QUICK)
    accuracy = table.query("quantity == 'accuracy' and run == ''")["value"].tolist()
    assert accuracy[0] == pytest.approx(metrics(folder)["val_accuracy"].iloc[-1]) and accuracy[0] > 0.2
    right = []
    for example in run.corpus.examples["validation"][2]:
        half = run.decode(example.tokens)[: len(example) // 2]
        tokens, coords = run.encode(f"{half}\n{half}")
        right += (run.model(tokens[None], coords[None])[0].argmax(dim=-1)[:-1] == tokens[1:])[len(half) :].tolist()
    assert accuracy[1] == pytest.approx(np.mean(right), abs=2e-4)
    shutil.rmtree(folder / "measurements")
    with mock_gpu("mps"):
        on_device = hrope.analyze(folder, split="validation", device="mps", **QUICK)
        assert "val_accuracy" in metrics(on_task("task=copy", "tag=mps"))
    np.testing.assert_allclose(on_device["value"], table["value"], atol=1e-3)


def test_an_interval_stays_within_what_a_share_can_be_and_never_claims_certainty():
    split = as_share(Estimate(0.7, -0.4, 1.8, n_units=500), is_difference=False)
    assert (split.low, split.high) == (0, 1) and as_share(Estimate(-0.7, -1.8, 0.4), True).low == -1
    solved, failed = (as_share(Estimate(value, value, value, n_units=100), False) for value in (1, 0))
    assert (solved.low, solved.high, failed.low, failed.high) == pytest.approx((0.9638, 1, 0, 0.0362), abs=1e-4)


def test_a_users_task_gets_verdicts_from_the_commands_without_its_code(cli, tmp_path):
    source = shutil.copy(ROOT / "examples/extension/my_tasks.py", tmp_path)
    command = "train", "-m", "task=my_tasks.reverse", *SMALL[1:]
    cli(*command, "model=rope_2d,random_rope_2d,learned", "seed=0,1").succeeded()
    Path(source).write_text(Path(source).read_text() + "# an edit\n")
    assert "1 finished" in cli(*command, "model=rope_2d", "run_root=runs").succeeded()
    Path(source).unlink()
    output = cli("evaluate", "logger=none", "workers=1", "max_documents=50", "compare=model").succeeded()
    assert "the task reverse" in output and "Examples: 50" in output and "would count twice" in output
    assert "Not applicable to learned. The encoding has no positions that far." in output
    table = pd.read_csv(tmp_path / "reports/latest/results.csv")
    assert set(table["analysis"]) == {"task"} and (tmp_path / "reports/latest/figures/task.pdf").exists()
    for quantity, sizes in (("accuracy_gap", [1, 2, 4]), ("exact_match_gap", [1, 2, 4]), ("accuracy_contrast", [1, 1])):
        assert table[table["quantity"] == quantity].dropna(subset="verdict")["x"].tolist() == sizes
    assert len(table.query("quantity == 'accuracy' and run.notna() and status == 'ok'")) == 2 * (3 + 3 + 1)


def test_a_worker_gets_a_tasks_examples_without_the_tasks_code():
    examples = draw_examples("count")
    sent = pickle.loads(pickle.dumps(TaskExamples("absent.count", examples.data)))
    assert sent.example("test/7", 4).as_bytes() == examples.example("test/7", 4).as_bytes()


def few(rng, size):
    return [rng.integers(2, size=5 + size).tolist()], [3]


def test_test_examples_that_are_trained_on_get_a_caveat(on_task):
    table = hrope.analyze(folder := on_task(f"task={__name__}.few", "model=learned"), **QUICK)
    assert manifest(folder)["repeated_share"] == pytest.approx(1 - (63 / 64) ** 32, abs=0.1)
    assert table["note"].str.contains("also occur in training").all()


def test_text_and_tasks_each_get_their_own_analyses(on_task, trained):
    runs = [on_task("task=copy"), trained()]
    table = hrope.analyze(runs, ["loss", "task"], max_documents=4, **QUICK)
    skipped = table.query("status == 'not_applicable'")
    assert skipped[["analysis", "corpus"]].to_numpy().tolist() == [["loss", "copy"], ["task", "text"]]
    assert skipped["note"].iloc[0].endswith("Choose analysis=task.")
    with pytest.raises(hrope.HropeError, match="has no tokenizer"):
        hrope.load_run(runs[0]).generate("ab")
    assert [window.tokens[0] for window in hrope.load_run(runs[0]).windows()] == [ord("|")] * 500


MALFORMED = {
    "beyond": (([[1, 2], [3]], [3]), "position 3 is outside 1 to 2"),
    "first": (([[1, 2]], [0]), "nothing precedes the first token"),
    "negative": (([[1, 2]], [-1]), "position -1 is outside"),
    "large": (([[1, 256]], [1]), "token id 256 is out of range"),
    "below": (([[1, -2]], [1]), "token id -2 is out of range"),
    "fraction": (([[1, 2.5]], [1]), "token ids must be integers, not float"),
    "mask": (([[1, 2]], [False, True]), "answers must be integers, not bool"),
    "text": ((["ab"], [1]), "token ids must be integers, not str"),
    "flat": (([1, 2], [1]), "a list of lists"),
    "nothing": (None, "a list of lists"),
    "empty": (([[1, 2], []], [1]), "every paragraph needs a token"),
    "unscored": (([[1, 2]], []), "no answers"),
    "twice": (([[1, 2]], [1, 1]), "twice"),
    "long": (([[1] * 9000], [1]), "has 9,000 tokens"),
}
globals().update({name: lambda rng, size, drawn=drawn: drawn for name, (drawn, _) in MALFORMED.items()})


def rarely(rng, size):
    return [[1, 2, 300 if size == 1 and rng.integers(8000) == 0 else 3]], [1]


def when_large(rng, size):
    return [[1, 100 * size]], [1]


def unseeded(rng, size):
    return [[1, random.randrange(9)]], [1]


def without_size(rng):
    return [[1, 2]], [1]


@pytest.mark.parametrize(
    ("task", "message"),
    [
        *((name, message) for name, (_, message) in MALFORMED.items()),
        ("when_large", "at size 4: the token id 400"),
        ("unseeded", "Draw every random number"),
        ("without_size", "failed at size 1 .TypeError"),
    ],
)
def test_a_malformed_example_is_refused(task, message):
    with pytest.raises(hrope.HropeError, match=message):
        draw_examples(f"{__name__}.{task}")


@pytest.mark.parametrize("task", ["large", "rarely"])
def test_a_malformed_example_is_refused_before_training_however_rare(task, tmp_path):
    with pytest.raises(hrope.HropeError, match="is out of range"):
        train(settings_of(*SMALL, f"task={__name__}.{task}", "steps=10000", f"run_root={tmp_path}"))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["task=coppy"], "Did you mean 'copy'"),
        (["task=copy", "corpus=planted"], "corpus has no effect with task="),
        (["task=copy", "model.context=512"], "model.context has no effect with task="),
    ],
)
def test_a_setting_that_does_not_fit_a_task_is_refused(overrides, message):
    with pytest.raises(hrope.HropeError, match=message):
        hrope.build(*overrides)


def test_the_explorer_opens_examples_of_every_size_and_marks_the_answers(on_task):
    run = hrope.load_run(on_task("task=copy", *TRAINED))
    explorer = Explorer([run], {})
    number = explorer.documents(Query(source={"run": 0}))["documents"].index("size 4, example 2")
    view = explorer.view(Query(source={"run": 0, "document": number}))
    _, original, copied = "".join(view["tokens"]).split("|")
    assert original == copied == "".join(view["tokens"][at] for at in view["answers"]) and len(copied) > 32
    tokens, coords = run.encode(f"|{original}\n|{copied}")
    is_right = (run.model(tokens[None], coords[None])[0, :-1].argmax(dim=-1) == tokens[1:])[-len(copied) :]
    assert view["models"][0]["isRight"] == is_right.tolist() and 0 < is_right.sum() < len(copied)


@pytest.mark.skipif(not CHROMIUM, reason="no chromium")
def test_a_task_in_a_browser(on_task, cli):
    url = printed_url(cli("explore", folder := on_task("task=copy"), "port=0"))
    with open_page() as page:
        page.goto(url.geturl())
        settle(page)
        answers = hrope.load_run(folder).corpus.example("test/0", 1).answers
        assert page.locator(".right, .wrong").count() == len(answers)
        assert f"of {len(answers)} answer tokens are right" in page.locator(".effect").text_content()


def test_only_a_task_whose_examples_repeat_can_have_overfitted(on_task):
    rising = read_manifest(on_task("task=copy")).model_copy(update={"best_validation_loss": 0.0})
    assert not rising.overfitting() and "overfitted" in rising.model_copy(update={"repeated_share": 0.5}).overfitting()
