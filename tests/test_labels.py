import math
from dataclasses import replace
from functools import cache, partial
from itertools import pairwise

import numpy as np
import pytest
import torch

import hrope
from data_modules.datamodule import BatchPlan, CorpusDataModule
from data_modules.store.stream import TokenStream
from data_modules.windows import document_windows, training_start
from helpers import analyze, build, made_up_documents, settings_of, write_lines
from hrope import load_run
from hrope.model.edits import DISPLACEMENT_AFTER, set_displacement
from hrope.model.labels import Labeller

# Two documents. The first: paragraphs of (2, 3) and (2) tokens. The second: (1, 2).
STREAM = TokenStream(
    np.arange(10),
    np.array([0, 7]),
    np.array([0, 5, 7]),
    np.array([0, 2, 5, 7, 8]),
    {"section": np.array([0, 0, 1, 0, 0])},
    np.ones(10),
)

merge, split = (partial(set_displacement, displacement=DISPLACEMENT_AFTER[kind]) for kind in ("merge", "split"))


@pytest.fixture(scope="module")
def store(prose):
    return build(prose)


@cache
def nested_model(*overrides):
    return settings_of("scale=tiny", "model.indexing=nested", *overrides).model


def labeller(store, *overrides, seed=0):
    return Labeller(nested_model(*overrides), store.info.lengths, seed)


def test_true_coordinates_by_hand():
    nested, counted = ({k: v.tolist() for k, v in STREAM.coordinates(3, 10, i).items()} for i in ("nested", "global"))
    assert nested == {
        "paragraph": [0, 0, 1, 1, 2, 2, 2],
        "sentence": [1, 1, 0, 0, 0, 1, 1],
        "token": [1, 2, 0, 1, 0, 0, 1],
        "section": [0, 0, 1, 1, 2, 2, 2],
        "document": [0, 0, 0, 0, 1, 1, 1],
    }
    assert counted == nested | {"sentence": [1, 1, 2, 2, 0, 1, 1], "token": [3, 4, 5, 6, 0, 1, 2]}
    assert STREAM.coordinates(8, 10, "nested")["paragraph"].tolist() == [0, 0]


@pytest.mark.parametrize("axis", ["paragraph", "sentence", "token"])
def test_fake_labels_have_the_density_of_the_real_ones(store, axis):
    stream, column = store.split("train").stream, ["paragraph", "sentence", "token"].index(axis)

    def boundaries(feed):
        windows = (feed(stream, start, start + 1000, (start,)) for start in range(0, len(stream) - 1000, 1000))
        # A paragraph's start is a sentence's too, even where the sentence index stays 0.
        changes = (w[1:, 2] == 0 if axis == "token" else np.diff(w[:, : column + 1], axis=0).any(1) for w in windows)
        return sum(map(np.count_nonzero, changes))

    real = boundaries(labeller(store))
    for rule in ("random", "resampled", "periodic"):
        assert boundaries(labeller(store).with_rule(axis, rule)) == pytest.approx(real, rel=0.08), rule


def test_random_labels_ignore_the_text_and_change_with_step_and_seed(store):
    stream, feed = store.split("train").stream, labeller(store, "model=random_axial")
    here, there = feed(stream, 0, 900, ("train", 0)), feed(stream, 5000, 5900, ("train", 0))
    assert np.array_equal(here[:, 0], there[:, 0]) and not np.array_equal(here[:, 1:], there[:, 1:])
    assert np.array_equal(here[:, 1:], labeller(store)(stream, 0, 900, ())[:, 1:])
    assert not np.array_equal(
        here[:, 0], labeller(store, "model=random_axial", seed=1)(stream, 0, 900, ("train", 0))[:, 0]
    )
    batches = CorpusDataModule(store, feed, BatchPlan(0, 512, 2, 2, 20), None).training
    assert len({tuple(row.tolist()) for step in range(20) for row in batches[step].coords[..., 0]}) == 40


def test_periodic_labels_are_a_grid_and_a_flat_model_gets_reading_order(store):
    stream = store.split("train").stream
    grid = labeller(store, "model=periodic_axial")(stream, 77, 2077, ())[:, 0]
    assert np.ptp(np.diff(np.flatnonzero(np.diff(grid)))) <= 1
    assert labeller(store, "model=rope")(stream, 77, 80, ()).tolist() == [[0, 0, 0], [0, 0, 1], [0, 0, 2]]


def test_by_default_no_coordinate_shows_a_control_where_true_paragraphs_begin(trained, tmp_path):
    """Moving the paragraph boundaries of a text, and keeping its sentences, must leave the control's input as it is."""
    run, stream = load_run(trained("model=random_axial")), load_run(trained()).corpus.split("test").document(0)
    moved = replace(stream, paragraph_starts=stream.sentence_starts[::4])
    assert torch.equal(*(run.window(text, "a", 0, 200).coords for text in (stream, moved)))

    chat = [{"paragraphs": [paragraph[:1] for paragraph in document]} for document in made_up_documents(40)]
    corpus = "corpus=segmented", f"corpus.path={write_lines(tmp_path / 'chat.jsonl', chat)}", "steps=1"
    assert run.sees("sentence") and not load_run(trained(*corpus, "model=random_axial")).sees("sentence")
    assert load_run(trained(*corpus, "model.axes.sentence.rule=real")).sees("sentence")


def test_variants_and_any_number_of_devices_get_the_same_batches(store):
    def step(name, micro=4, world_size=1):
        feed = labeller(store, f"model={name}")
        plans = [BatchPlan(0, 64, 4, micro, 9, rank, world_size) for rank in range(world_size)]
        ranks = [CorpusDataModule(store, feed, plan, None).training for plan in plans]
        accumulation = plans[0].accumulation
        parts = [batches[5 * accumulation + i] for i in range(accumulation) for batches in ranks]
        return [torch.cat(column) for column in zip(*parts, strict=True)]

    tokens, coords, targets = step("random_axial")
    assert torch.equal(tokens[:, 1:], targets[:, :-1])
    for name in ("hierarchical", "periodic_axial", "sentence_axial", "rope"):
        assert torch.equal(step(name)[0], tokens)
    torch.testing.assert_close(step("random_axial", micro=1, world_size=2), [tokens, coords, targets])


@pytest.mark.parametrize("tokens", [101, 199, 200, 1000, 1037])
def test_a_pass_has_no_window_twice_and_none_past_the_end(tokens):
    per_pass = max(1, tokens // 100 - 1)
    for number in range(30):
        starts = sorted(training_start(tokens, 100, 0, number * per_pass + i) for i in range(per_pass))
        assert starts[-1] + 100 < tokens and all(b - a == 100 for a, b in pairwise(starts))


def test_validation_counts_each_token_once_on_three_processes(store):
    parts = [CorpusDataModule(store, labeller(store), BatchPlan(0, 300, 6, 2, 1, rank, 3), None) for rank in range(3)]
    targets = torch.cat([batch.targets.flatten() for part in parts for batch in part.val_dataloader()])
    assert sorted(targets[targets >= 0].tolist()) == sorted(store.split("validation").stream.tokens[1:].tolist())


def test_a_tail_counts_from_64_tokens():
    assert document_windows(256 + 63, 256) == [(0, 256)]
    assert document_windows(256 + 64, 256) == [(0, 256), (256, 320)]


def test_merge_then_split_restores_and_each_touches_one_boundary_of_one_axis():
    coords = torch.tensor([[0, 0, 0], [0, 1, 1], [1, 0, 0], [1, 1, 1], [2, 0, 0], [2, 1, 1]])
    merged, halved = merge(coords, 0, 2), split(coords, 0, 3)
    assert merged[:, 0].tolist() == [0, 0, 0, 0, 1, 1] and halved[:, 0].tolist() == [0, 0, 1, 2, 3, 3]
    assert torch.equal(merged[:, 1:], coords[:, 1:]) and torch.equal(halved[:, 1:], coords[:, 1:])
    assert torch.equal(split(merged, 0, 2), coords) and torch.equal(merge(halved, 0, 3), coords)
    assert set_displacement(coords, 1, 1, 5)[:, 1].tolist() == [0, 5, 0, 1, 0, 1]  # only up to the restart


def test_an_automatic_base_keeps_the_slowest_plane_from_wrapping_and_is_shared_with_the_control(trained):
    options = [f"model.axes.{axis}.base=auto" for axis in ("paragraph", "token")] + ["model.indexing=nested"]
    real, control = (load_run(trained(f"model={name}", *options)) for name in ("hierarchical", "random_axial"))
    torch.testing.assert_close(real.frequencies(), control.frequencies())
    for axis in ("paragraph", "token"):
        span = max(np.ptp(window.true[axis].numpy()) for window in real.windows("test"))
        assert math.pi / 2 < span * real.frequencies()[axis][-1] < 1.2 * math.pi


@pytest.mark.parametrize("model", ["hierarchical", "random_axial", "sentence_axial", "partial_rope"])
def test_distances_run_on_across_packed_documents_as_in_rope(tiny, model):
    _, data = hrope.build(*tiny, f"model={model}", "model.context=1024")
    batch, end = data.training[0], data.store.split("train").stream.tokens[-1]
    steps = batch.coords.diff(dim=1)
    assert (batch.tokens[:, :-1] == int(end)).any() and (steps[..., 2] == 1).all() and steps.min() == 0


def test_runs_whose_token_index_restarted_are_not_taken_for_matched(trained):
    restarted = trained("model.axes.token.rule=real")
    table = analyze([restarted, trained("model=random_axial"), trained("model=rope")], "loss")
    gaps = table.query("quantity == 'loss_gap'").set_index("control")
    assert gaps["status"]["random_axial"] == "not_comparable" and "restarted at each packed" in gaps["note"]["rope"]
