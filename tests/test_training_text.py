"""Text that a model was trained on is never measured as held out."""

import json
import pickle
import random
import shutil
import textwrap

import numpy as np
import pytest

import hrope
from data_modules import planted
from data_modules.heldout import held_out_documents
from data_modules.settings import SPLITS, CorpusSettings
from data_modules.store import shingles
from data_modules.store.shingles import HashedText, HeldOutIndex, Sketch, SketchWriter
from helpers import ROOT, analyze, as_text, build, made_up_documents, write_lines
from hrope.core.errors import HropeError
from hrope.evaluation.measurement import Measurement, Request, Sample

TRAINING = [as_text(document) for document in made_up_documents(30, seed=1)]
FRESH = [as_text(document) for document in made_up_documents(40, seed=1)[30:]]  # the same words
CHINESE = "".join(random.Random(0).choices([chr(code) for code in range(0x4E00, 0x4F00)], k=600))
FORM = "Dear {0}, we are pleased to confirm that your order has left our warehouse. Its number is {1}. " + (
    "Should anything be missing or broken, please write to us within thirty days, {0}, and we shall replace it."
)


def reworded(text, every):
    return " ".join("other" if n % every == 0 else word for n, word in enumerate(text.split()))


REPEATS = {
    "copy": TRAINING[0],
    "capitals": TRAINING[1].upper(),
    "wrapped": textwrap.fill(TRAINING[2].replace(".", " ."), 40),
    "reworded": reworded(TRAINING[3], 25),
    "excerpt": " ".join(TRAINING[4].split()[33:93]),
    "joined": "\n".join(text.split("\n\n")[1] + text.split("\n\n")[2] for text in TRAINING[5:12]),
    "template": FORM.format("Ada", 1234),
    "short": "THANK you",
    "chinese": CHINESE[101:300] + "新" + CHINESE[301:500],
    "symbols": ":-)  !!",
}
TRAINED = [*TRAINING, FORM.format("Bo", 77), "Thank you!", CHINESE, ":-) !!"]
HONEST = [*FRESH, FRESH[0] + "\n\n" + TRAINING[0][:400], "Thank you, Bo.", CHINESE[::-1], ":-("]


def segmented(path, **splits):
    rows = [{"split": name, "paragraphs": [[text]]} for name, texts in splits.items() for text in texts]
    return write_lines(path, rows)


def texts_of(store, split="test"):
    documents = held_out_documents(store, split, 1, None, None)
    return [" ".join(store.encoder.tokenizer.decode(d.load().tokens.tolist()).split()) for d in documents]


def plain(texts):
    return [" ".join(text.split()) for text in texts]


def test_a_store_leaves_out_and_counts_every_kind_of_repeat_and_nothing_else(tmp_path):
    splits = {"train": TRAINED, "validation": [TRAINING[9], FRESH[0]], "test": [*REPEATS.values(), *HONEST]}
    store = build(segmented(tmp_path / "a.jsonl", **splits), source="segmented")
    assert texts_of(store) == plain(HONEST) and texts_of(store, "validation") == plain(FRESH[:1])
    assert store.info.repeats == {"validation": 1, "test": len(REPEATS)}
    assert store.info.notes["test documents left out because they repeat training text"] == len(REPEATS)


def test_text_beyond_the_token_budget_is_not_training_text(tmp_path):
    path = segmented(tmp_path / "a.jsonl", train=TRAINING, validation=FRESH, test=[TRAINING[0], TRAINING[-1]])
    assert texts_of(build(path, source="segmented", max_tokens=3000)) == plain(TRAINING[-1:])


def test_a_corpus_of_one_template_has_nothing_to_hold_out(tmp_path):
    store = build(write_lines(tmp_path / "a.jsonl", [{"text": FORM.format(f"n{n}", n)} for n in range(40)]))
    assert any("that split is empty" in warning for warning in store.info.warnings)
    with pytest.raises(HropeError, match=r"Every validation document .* repeats training text"):
        store.split("validation")


def test_the_share_of_repeated_words_equals_that_found_with_sets():
    rng, words = random.Random(0), [f"w{n}" for n in range(500)]
    training = rng.choices(words, k=40_000)  # longer than a chunk
    known = {tuple(training[at : at + 8]) for at in range(9000)}
    documents = [
        [rng.choice(words) if rng.random() < n / 150 else w for w in training[n * 99 :][:99]] for n in range(60)
    ]
    covered = [{at + k for at in range(92) if tuple(d[at : at + 8]) in known for k in range(8)} for d in documents]
    hashed = [HashedText.of(" ".join(document)) for document in documents]
    index = HeldOutIndex(hashed)
    index.add_training_text(HashedText.of(" ".join(training)))
    repeats = list(map(index.sketch().is_repeated_by, hashed))
    assert repeats == [len(places) > 99 / 2 for places in covered] and 15 < sum(repeats) < 45


def test_the_hashes_are_those_that_stored_sketches_hold():
    text = HashedText.of("One two three four five six seven 八.")
    assert (text.whole.tolist(), text.shingles().tolist()) == ([14306004213390091130], [16993051912877812711])


@pytest.mark.parametrize("options", [{}, {"strength": 1.0}])
def test_the_few_words_of_the_planted_corpus_make_no_repeats(options):
    texts = [HashedText.of(d.text) for d in planted.documents(CorpusSettings(source="planted", **options))]
    index = HeldOutIndex(texts[:120])
    for text in texts[120:]:
        index.add_training_text(text)
    assert not any(map(index.sketch().is_repeated_by, texts[:120]))


def test_a_sketch_is_bounded_and_knows_which_documents_it_cannot_judge(tmp_path, monkeypatch):
    monkeypatch.setattr(shingles, "_SKETCH_HASHES", 400)
    short, writer = [f"Note {n}" for n in range(1200)], SketchWriter()
    for text in (*TRAINING, *short):
        writer.add_training_text(HashedText.of(text))
    writer.write(tmp_path / "sketch.npz")
    sketch = Sketch.read(tmp_path / "sketch.npz")
    assert (tmp_path / "sketch.npz").stat().st_size < 2 * 400 * 4 + 1000
    found = [sketch.is_repeated_by(HashedText.of(text)) for text in (*(t[50:] for t in TRAINING), *FRESH)]
    assert found == [True] * len(TRAINING) + [False] * len(FRESH)
    judged, found = np.array([(sketch.can_judge(t), sketch.is_repeated_by(t)) for t in map(HashedText.of, short)]).T
    assert np.array_equal(judged, found) and 0.25 < judged.mean() < 0.4


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")
    return segmented(folder / "a.jsonl", train=TRAINED, validation=FRESH[:2], test=FRESH[2:4])


@pytest.fixture(scope="module")
def run(trained, corpus):
    return trained("corpus=segmented", f"corpus.path={corpus}")


def for_run(folder, path, **splits):
    tokenizer = str(folder / "corpus/tokenizer.json")
    return build(segmented(path, **splits), source="segmented", tokenizer=tokenizer)


@pytest.mark.parametrize("has_store", [True, False], ids=["by its store", "by its sketch"])
def test_on_another_corpus_a_run_leaves_out_its_own_training_text(run, tmp_path, monkeypatch, has_store):
    if not has_store:
        monkeypatch.setenv("HROPE_CACHE", str(tmp_path / "another machine"))
    subject, store = hrope.load_run(run), for_run(run, tmp_path / "b.jsonl", test=[*REPEATS.values(), *HONEST])
    subject.use_corpus(store)
    assert texts_of(pickle.loads(pickle.dumps(subject.at("best"))).corpus) == plain(HONEST)
    assert not [caveat for caveat in subject.caveats() if "compared" in caveat]

    def key():
        return Request(subject, Measurement(), Sample("test", 1, None), tmp_path).folder

    with_repeats_left_out, subject.corpus = key(), store
    assert key() != with_repeats_left_out


def test_the_training_text_alone_is_refused_in_any_format(run, tmp_path):
    (tmp_path / "book.txt").write_text("\n".join(text.replace("\n\n", "\n") for text in TRAINING))
    with pytest.raises(HropeError, match=r"Every test document .* repeats training text"):
        analyze(run, "loss", corpus={"path": str(tmp_path / "book.txt")})


def test_the_text_that_the_initial_weights_were_trained_on_is_left_out_too(run, trained, tmp_path):
    path = segmented(tmp_path / "b.jsonl", train=FRESH[:5], validation=FRESH[5:6], test=[TRAINING[0], FRESH[6]])
    tokenizer = f"corpus.tokenizer={run / 'corpus/tokenizer.json'}"
    child = hrope.load_run(trained("corpus=segmented", f"corpus.path={path}", tokenizer, f"init_from={run}"))
    assert {window.document for window in child.windows()} == {"test/1"}


def test_a_released_run_uses_its_store_where_that_is_found_and_else_says_so(tmp_path):
    (folder,) = shutil.copytree(ROOT / "tests/formats/2/finished", tmp_path / "runs").iterdir()
    whole, subject = build(None, store=str(ROOT / "tests/formats/2/store")), hrope.load_run(folder)
    trained_on = subject.decode(whole.split("train").document(1).tokens)
    store, cache = for_run(folder, tmp_path / "b.jsonl", test=[FRESH[0], trained_on]), tmp_path / "cache"
    subject.use_corpus(store, str(cache))
    assert not subject.corpus.left_out and "2 held-out documents could not be compared" in next(subject.caveats())
    shutil.copytree(whole.folder, cache / "stores/old")
    subject.use_corpus(store, str(cache))
    assert subject.corpus.left_out == {"test/1"} and not list(subject.caveats())


@pytest.fixture
def overlapping(trained, tmp_path, monkeypatch):
    """A run on a store as format 2 wrote it, whose first test document is also a training document."""
    with monkeypatch.context() as patch:
        patch.setattr(Sketch, "is_repeated_by", lambda *_: False)
        patch.setenv("HROPE_CACHE", str(tmp_path / "cache"))
        splits = dict(zip(SPLITS, (TRAINING[:6], FRESH[:2], [TRAINING[2], *FRESH[2:5]]), strict=True))
        folder = build(segmented(tmp_path / "a.jsonl", **splits), source="segmented").folder
    info = json.loads((folder / "store.json").read_text())
    (folder / "store.json").write_text(json.dumps(info | {"format_version": 2, "checksums": {}}))
    (folder / "sketch.npz").unlink()
    return trained(f"corpus.store={folder}")


def test_a_released_store_whose_splits_overlap_is_measured_without_the_overlap(overlapping):
    assert {window.document for window in hrope.load_run(overlapping).windows()} == {"test/1", "test/2", "test/3"}
