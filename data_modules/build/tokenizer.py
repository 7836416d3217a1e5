"""Get a tokenizer: train a byte-level BPE, or load a Hub tokenizer or a tokenizer.json."""

import re
from collections.abc import Iterable
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from data_modules.store.offsets import chunks
from hrope.core.errors import HropeError
from hrope.core.hub_errors import explained

END_OF_TEXT = "<|endoftext|>"
_END_OF_TEXT_NAMES = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "[SEP]")
_ALIASES = {"gpt2": "openai-community/gpt2"}
_ENDLESS_RUN = re.compile(r"(?<=\S{200})\S+|(?<=\s{200})\s+")


def train_bpe(texts: Iterable[str], vocab_size: int) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=[END_OF_TEXT],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    # Training takes time quadratic in a word's length, so endless words are cut short.
    pieces = (_shortened(piece) for text in texts for _, piece in chunks(text))
    tokenizer.train_from_iterator(pieces, trainer)
    return tokenizer


def _shortened(text: str) -> str:
    words = text.split(" ")
    return text if max(map(len, words)) <= 200 else _ENDLESS_RUN.sub("", text)


def local_file(name: str) -> Path | None:
    """The tokenizer.json that `name` points at, if it is a path."""
    path = Path(name).expanduser()
    path = path / "tokenizer.json" if path.is_dir() else path
    if name.endswith(".json") and not path.is_file():
        raise HropeError(f"corpus.tokenizer={name} does not exist. Give a tokenizer.json, a Hub id or bpe.")
    return path if name != "bpe" and path.is_file() else None


def load_named(name: str) -> Tokenizer:
    """A tokenizer from a file or the Hub, stripped of what would add or drop tokens."""
    file = local_file(name) or _download(_ALIASES.get(name, name))
    try:
        tokenizer = Tokenizer.from_file(str(file))
    except Exception as error:  # tokenizers raises plain Exception
        raise HropeError(
            f"{file} is no tokenizer ({' '.join(str(error).split())[:200]}). Name another with "
            "corpus.tokenizer=<tokenizer.json>, or train one with corpus.tokenizer=bpe."
        ) from error
    tokenizer.no_padding()
    tokenizer.no_truncation()
    tokenizer.post_processor = None
    if all(tokenizer.token_to_id(token) is None for token in _END_OF_TEXT_NAMES):
        tokenizer.add_special_tokens([END_OF_TEXT])
    return tokenizer


def _download(repository: str) -> str:
    from huggingface_hub import hf_hub_download

    instead = "work without the Hub: corpus.tokenizer=bpe or =<tokenizer.json>, with corpus.path=<your files>"
    with explained(f"the tokenizer {repository}", "corpus.tokenizer", instead):
        return hf_hub_download(repository, "tokenizer.json")


def end_of_text(tokenizer: Tokenizer) -> int:
    return next(i for name in _END_OF_TEXT_NAMES if (i := tokenizer.token_to_id(name)) is not None)
