import json
import random
from itertools import accumulate

import pytest

from data_modules.segment.marks import ORDINAL
from data_modules.segment.sentences import SentenceSplitter, train_punkt, with_whitespace
from helpers import build, write_lines
from hrope.core.errors import HropeError

# | marks where a sentence begins.
CASES = [
    "वह बाज़ार गया। |क्या तुम चलोगे? |चलो॥ |ठीक है।",
    "یہ میرا گھر ہے۔ |کیا تم آؤ گے؟ |ہاں۔",
    "ዛሬ ዝናብ ነው።|ነገ እንሄዳለን። |ደህና ነህ፧",
    "မိုးရွာတယ်။ |အိမ်မှာနေမယ်။",
    "Πού πας; |Στο σπίτι. |It rained; we left.",
    '她问："你去吗？"|我点头。|"走吧。"|他们走了！',
    "「行こう！」と彼は言った。|“好！”，他说。|値は１．５です．|終わり。",
    "Il dit : « Viens ici ! » |Elle vint. |« Pourquoi ? » dit-elle. |« Rien ! », fit-il. |« Bon. »",
    "Er rief: »Komm!« |Sie kam. |„Gut.“ |Dann ging er.",
    "— Где ты? — спросил он. |— Здесь.",
    '"Are you cold?" asked Ann. |"No!" said Tom. |"Go!" |Tom ran.',
    "It fell in 1204.[12] |It rose again.[a][citation needed] |Nobody knows why. [3, 4] |It is old.² |Go.[7]",
    "(It was late.) |**Mind this.** |We left.",
    "We met Sgt. Ray and Mrs. Dow in St. Ives (see Fig. 2), e.g. at noon. |They live on Mill St. |We left.",
    '"Was it you, Dr. Lee?" |It was.',
    "1. The first step costs 3.50 at a.b.com. |It waits . . . |Then it goes.",
    "Lee et al. came on Jan. 5 with maps etc. and tents. |They sold the maps etc. |We left.",
    "他说：'好。'|大家走了。",
    "did you go? |yes. |it was fun!",
    'He said , " We left . " |" Go . |Now , " she said .',
    '"It is late. |"We must go," he said. |Ask J. R. Lee at 5 p.m. today.',
    "它很古老。[1]|我们走了。",
]


UNTRAINED = SentenceSplitter(train_punkt(""))


@pytest.mark.parametrize("case", CASES)
def test_sentences_without_any_training(case):
    assert UNTRAINED.split(case.replace("|", "") + "\n\n") == (case + "\n\n").split("|")


@pytest.mark.parametrize(
    ("rules", "case"),
    [
        (1, "We met Sgt. |Ray. |वह गया। हम रहे। 「好。」|他走了！"),
        (2, 'We met Sgt. Ray. |वह गया। |"No!" Tom said. |It fell. |[He] left.'),
    ],
)
def test_the_earlier_rules_cut_as_they_did(rules, case):
    splitter = SentenceSplitter({"abbreviations": [], "orthography": {}, "rules": rules})
    assert splitter.split(case.replace("|", "")) == case.split("|")


def test_those_sentences_survive_a_dump(tmp_path):
    rows = [{"text": case.replace("|", "")} for case in CASES]
    first = build(write_lines(tmp_path / "a.jsonl", rows), dump=tmp_path / "dump.jsonl")
    assert build(tmp_path / "dump.jsonl", source="segmented").info.fingerprint == first.info.fingerprint


def test_a_long_run_of_closing_brackets_takes_no_time():
    run = ")" * 150
    assert with_whitespace([f"a{run}", f"b。{run}", "c\n"]) == [f"a{run} ", f"b。{run}", "c\n"]


def test_long_paragraphs_without_boundaries_are_doubted(tmp_path, prose):
    rows = [{"text": f"{number} " + "วันนี้ฝนตกหนักมาก " * 30} for number in range(8)]
    assert "almost no sentence boundaries" in build(write_lines(tmp_path / "a.jsonl", rows)).info.warnings[0]
    assert not build(prose).info.warnings


def test_one_long_line_is_not_subject_to_nltks_time_limit(monkeypatch):
    monkeypatch.setattr("nltk.redos.DEFAULT_TIMEOUT", 0.05, raising=False)
    assert len(UNTRAINED.split("The road was long and we walked it. " * 100_000)) == 100_000


def test_frequent_abbreviations_are_learned_with_what_follows_them():
    text = "We met Dott. Lee at the gate with ca. ten of them. They sold maps usw. The day was long. " * 50
    sample = "We met Dott. Lee with ca. ten maps usw. The end."
    assert len(UNTRAINED.split(sample)) == 4
    learned = SentenceSplitter(train_punkt(text))
    assert learned.split(sample) == ["We met Dott. Lee with ca. ten maps usw. ", "The end."]


@pytest.mark.parametrize("times", [2, 6])
def test_a_short_word_that_ends_a_few_sentences_still_ends_them(times):
    from nltk.tokenize.punkt import PunktTrainer

    text = "We saw the boat and took her out to the far end of the bay to test it. Nobody came along. " * times
    assert "it" in PunktTrainer(text).get_params().abbrev_types
    learned = train_punkt(text)
    assert SentenceSplitter(learned).split("We did it. Nobody came.") == ["We did it. ", "Nobody came."]
    assert times > 2 or not learned["abbreviations"]


def test_a_store_keeps_no_rare_word_for_its_splitter(tmp_path):
    rows = [{"text": f"We met Dott. Lee at gate {n} yesterday. They walked home together."} for n in range(20)]
    rows += [{"text": f"Ask Zorblat for the pin qx7., and tell {n} people. He lives at Quexley."} for n in range(3)]
    for name in ("train", "valid", "test"):
        write_lines(tmp_path / f"{name}.jsonl", rows if name == "train" else [{"text": f"The {name} split."}])
    kept = json.loads((build(tmp_path).folder / "punkt.json").read_text())
    assert kept == {"abbreviations": ["dott"], "titles": ["dott"], "rules": 3}


def test_the_shortcuts_give_what_plain_punkt_gives():
    from nltk.tokenize.punkt import PunktTrainer

    words = ["Dr. Lee", "J. Smith", "The", "house.", "House,", "3.", "etc.", "(so.)", "why?", "far-off.", "so ..."]
    text = " ".join(random.Random(0).choices(words + ["house", "the"] * 6, k=4000))
    learned = set(train_punkt(text)["abbreviations"]) - {ORDINAL}
    assert learned == PunktTrainer(text).get_params().abbrev_types >= {"dr"}


def test_a_missing_punkt_tab_is_an_error_and_no_silent_switch(prose, monkeypatch):
    monkeypatch.setattr("nltk.data.path", [])
    with pytest.raises(HropeError, match=r"nltk\.downloader punkt_tab"):
        build(prose, sentences="punkt_tab")


def english(real_data):
    documents = []
    for line in (real_data / "ud-english-ewt/en_ewt-ud-dev.conllu").read_text().splitlines():
        if line.startswith("# newdoc"):
            documents.append([])
        elif line.startswith("# newpar"):
            documents[-1].append([])
        elif line.startswith("# text = "):
            documents[-1][-1].append(line.removeprefix("# text = "))
    return documents


@pytest.mark.parametrize(
    ("language", "least"), [("en", 0.875), ("de", 0.97), ("fr", 0.961), ("zh", 0.984), ("hi", 0.95)]
)
def test_sentence_boundaries_on_universal_dependencies(real_data, tmp_path, language, least):
    if language == "en":
        documents = english(real_data)
    else:
        lines = (real_data / f"ud-pud/{language}.jsonl").read_text().splitlines()
        documents = [json.loads(line)["paragraphs"] for line in lines]
    gold = [paragraph for document in documents for paragraph in document]
    assert sum(map(len, gold)) == (2001 if language == "en" else 1000)
    space = "" if language == "zh" else " "
    rows = [{"text": "\n\n".join(map(space.join, document))} for document in documents]
    build(write_lines(tmp_path / "a.jsonl", rows), dump=tmp_path / "dump.jsonl")
    dumped = sorted(
        map(json.loads, (tmp_path / "dump.jsonl").read_text().splitlines()), key=lambda row: int(row["id"].split()[-1])
    )

    def inner_boundaries(paragraphs):
        ends = (list(accumulate(len("".join(s.split())) for s in paragraph))[:-1] for paragraph in paragraphs)
        return {(index, end) for index, own in enumerate(ends) for end in own}

    truth, found = inner_boundaries(gold), inner_boundaries([p for row in dumped for p in row["paragraphs"]])
    f1 = 2 * len(truth & found) / (len(truth) + len(found))
    print(f"F1 {f1:.3f}")
    assert f1 >= least
