"""Keep every model's training text out of the documents that it is measured and compared on."""

from collections.abc import Iterator, Sequence

from data_modules.heldout import SPLIT_CHOICES
from data_modules.store import Store
from hrope.evaluation.groups import Group
from hrope.runs.differences import partition


def share_documents(groups: Sequence[Group], split: str) -> list[str]:
    """Leave a document out for all the models on its corpus if it is left out for one. Returns the notices of that."""
    notices: list[str] = []
    for peers in partition((g for g in groups if g.first.has_corpus), lambda g: g.first.corpus.info.fingerprint):
        subjects = [subject for group in peers for subject in group.subjects]
        left_out = {name for subject in subjects for name in subject.corpus.left_out}
        for subject in subjects:
            subject.corpus = subject.corpus.without(left_out)
        notices += _notices(subjects[0].corpus, peers[0].corpus, split)
    return notices


def _notices(store: Store, label: str, split: str) -> Iterator[str]:
    for name in SPLIT_CHOICES.get(split, ()):
        when_built = store.info.repeats.get(name, 0)
        if count := when_built + sum(document.startswith(f"{name}/") for document in store.left_out):
            yield (
                f"Left out {count:,} of the {when_built + store.info.splits[name].documents:,} {name} documents of "
                f"{label} for every model, because they repeat training text."
            )
