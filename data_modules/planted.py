"""A synthetic corpus whose paragraphs matter by a known amount: a positive and a negative control for a study.

Each paragraph has a topic. A word comes from that topic with the probability `strength`, and else from all words.
"""

from collections.abc import Iterator

import numpy as np

from data_modules.segment.document import Document, Paragraph
from data_modules.segment.paragraphs import SEPARATOR
from data_modules.settings import CorpusSettings
from hrope.core.seeds import derive_rng

DOCUMENTS = 800
DOCUMENT_WORDS = 512
TOPICS = np.array([[consonant + vowel for vowel in "aeio"] for consonant in "bdfgklmnprst"])  # 12 of 4 words


def documents(settings: CorpusSettings) -> Iterator[Document]:
    """The same random numbers serve every strength and persistence, so the corpora differ in those two alone."""
    for number in range(DOCUMENTS):
        # Six uniform numbers for each word: whether it opens a paragraph, whether that paragraph keeps the topic,
        # whether the word is topical, the paragraph's new topic, the topic of a word that is not topical, and the word.
        opens, keeps, topical, new_topic, any_topic, word = derive_rng(0, "planted", number).random((6, DOCUMENT_WORDS))
        starts = np.union1d([0], np.flatnonzero(opens < 1 / settings.paragraph_words))
        changes = np.union1d([0], starts[keeps[starts] >= settings.persistence])  # it may draw the same topic again
        own_topic = new_topic[np.repeat(changes, np.diff(changes, append=DOCUMENT_WORDS))]
        topic = np.where(topical < settings.strength, own_topic, any_topic)
        words = TOPICS[(topic * TOPICS.shape[0]).astype(int), (word * TOPICS.shape[1]).astype(int)]
        paragraphs = [Paragraph([" ".join(part) + SEPARATOR]) for part in np.split(words, starts[1:])]
        yield Document(paragraphs, "blank_lines", f"planted {number}", f"planted {number}")
