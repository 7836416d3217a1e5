"""Keep every model's training text out of the documents that it is measured and compared on."""

from collections.abc import Iterator, Sequence

from data_modules.heldout import SPLIT_CHOICES, held_out_documents
from hrope.evaluation.groups import corpus_label, partition
from hrope.model.subject import Subject


def share_documents(subjects: Sequence[Subject], split: str) -> list[str]:
    """Leave a document out for all the models on its corpus if it is left out for one. Returns the notices of that."""
    measured = [subject for subject in subjects if subject.has_corpus]
    notices: list[str] = []
    for peers in partition(measured, lambda subject: subject.corpus.info.fingerprint):
        left_out = frozenset[str]().union(*(subject.corpus.left_out for subject in peers))
        for subject in peers:
            subject.corpus = subject.corpus.without(left_out)
        notices += _notices(peers[0], corpus_label(peers[0], measured), split)
    return notices


def _notices(subject: Subject, label: str, split: str) -> Iterator[str]:
    store = subject.corpus
    for name in SPLIT_CHOICES.get(split, ()):
        count = store.info.repeats.get(name, 0) + sum(key.startswith(f"{name}/") for key in store.left_out)
        if count:
            kept = len(held_out_documents(store, name, subject.context, None, None))
            yield (
                f"{count:,} of the {count + kept:,} {name} documents of {label} repeat training text, and are left "
                "out for every model."
            )
