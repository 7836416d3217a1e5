"""Train a byte-level BPE or load a tokenizer, and find its start and end-of-text tokens."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from data_modules.store import INFO_FILE
from data_modules.store.encoder import TOKENIZER_FILE
from data_modules.store.tokens import chunks
from hrope.core.errors import HropeError, explained, one_line

END_OF_TEXT = "<|endoftext|>"
_END_OF_TEXT_NAMES = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "[SEP]")
_CONFIG_FILES = ("tokenizer_config.json", "config.json")
_ALIASES = {"gpt2": "openai-community/gpt2"}
_ENDLESS_RUN = re.compile(r"(?<=\S{200})\S+|(?<=\s{200})\s+")


def train_bpe(texts: Iterable[str], vocab_size: int) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        min_frequency=3,  # or a small corpus would fill its vocabulary with words that occur once, such as a password
        special_tokens=[END_OF_TEXT],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    pieces = (_shortened(piece) for text in texts for _, piece in chunks(text))
    tokenizer.train_from_iterator(pieces, trainer)
    return tokenizer


def _shortened(text: str) -> str:
    """The text with its endless words cut short, since training takes time quadratic in a word's length."""
    return text if max(map(len, text.split(" "))) <= 200 else _ENDLESS_RUN.sub("", text)


def local_file(name: str) -> Path | None:
    """The tokenizer.json that `name` points at, if it is a path."""
    path = Path(name).expanduser()
    path = path / TOKENIZER_FILE if path.is_dir() else path
    if name.endswith(".json") and not path.is_file():
        raise HropeError(f"corpus.tokenizer={name} does not exist. Give a tokenizer.json, a Hub id or bpe.")
    return path if name != "bpe" and path.is_file() else None


def load_named(name: str) -> Tokenizer:
    """A tokenizer from a file or the Hub. It neither pads nor truncates, and `end_of_text` works on it."""
    file = _locate(name)
    tokenizer = _read(file)
    if file.with_name(INFO_FILE).is_file():  # a store's tokenizer keeps the end-of-text token of its documents
        return tokenizer
    end = _choose_end_of_text(tokenizer, file)
    tokenizer.post_processor = None
    if end != _first_by_name(tokenizer):  # then the store's tokenizer.json has to record the choice
        token = {"id": "end", "ids": [end], "tokens": [tokenizer.id_to_token(end)]}
        tokenizer.post_processor = processors.TemplateProcessing(single="$A end", special_tokens=[token])
    return tokenizer


def end_of_text(tokenizer: Tokenizer) -> int:
    """The token that ends each document, for a tokenizer from `train_bpe`, `load_named` or a store."""
    appended = _added_around_text(tokenizer)[1]
    end = _first_by_name(tokenizer) if appended is None else appended
    assert end is not None
    return end


def start_token(name: str) -> int | None:
    """The token that this tokenizer puts before every text, as Llama's does. Most have none."""
    file = _locate(name)
    tokenizer = _read(file)
    config, _ = _configs_beside(file)
    first = _added_around_text(tokenizer)[0]
    if first is None and config.get("add_bos_token"):
        return _declared(tokenizer, config.get("bos_token"))
    return first


def download_configs(repository: str, revision: str) -> None:
    """Download the files that name a Hub tokenizer's special tokens, where it has them."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    for name in _CONFIG_FILES:
        with suppress(EntryNotFoundError):
            hf_hub_download(repository, name, revision=revision)


def _locate(name: str) -> Path:
    """The tokenizer.json of a path or of a Hub id, which is downloaded if need be."""
    if file := local_file(name):
        return file
    from huggingface_hub import hf_hub_download

    repository = _ALIASES.get(name, name)
    instead = "work without the Hub: corpus.tokenizer=bpe or =<tokenizer.json>, with corpus.path=<your files>"
    with explained(f"the tokenizer {repository}", "corpus.tokenizer", instead):
        file = Path(hf_hub_download(repository, TOKENIZER_FILE))
        download_configs(repository, revision=file.parent.name)  # the folder is named after the commit
    return file


def _read(file: Path) -> Tokenizer:
    try:
        tokenizer = Tokenizer.from_file(str(file))
    except Exception as error:  # tokenizers raises plain Exception
        raise HropeError(
            f"{file} is no tokenizer ({one_line(error)}). Name another with "
            "corpus.tokenizer=<tokenizer.json>, or train one with corpus.tokenizer=bpe."
        ) from error
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def _configs_beside(file: Path) -> list[dict[str, Any]]:
    """The tokenizer's config and the model's. Each is empty if it is absent, or if `file` is no model's tokenizer."""
    configs = []
    for path in map(file.with_name, _CONFIG_FILES):
        try:
            configs.append(dict(json.loads(path.read_bytes())) if file.name == TOKENIZER_FILE and path.exists() else {})
        except (OSError, ValueError, TypeError) as error:
            raise HropeError(
                f"{path} should name the special tokens of {file.name}, but cannot be read ({error}). "
                "Restore it, or move the tokenizer to a folder of its own."
            ) from error
    return configs


def _choose_end_of_text(tokenizer: Tokenizer, file: Path) -> int:
    """Follow the tokenizer's config, the model's, and then the special tokens. As a last resort, add a token."""
    tokenizer_config, model_config = _configs_beside(file)
    named = _declared(tokenizer, tokenizer_config.get("eos_token"))
    if named is not None:
        return named
    numbered = _declared(tokenizer, model_config.get("eos_token_id"))
    special = {index for index, token in tokenizer.get_added_tokens_decoder().items() if token.special}
    # The model's id may be a leftover default of transformers, so an ordinary token yields to a special one.
    candidates = [numbered, _added_around_text(tokenizer)[1], *map(tokenizer.token_to_id, _END_OF_TEXT_NAMES)]
    found = next((index for index in candidates if index in special), numbered)
    if found is not None:
        return found
    tokenizer.add_special_tokens([END_OF_TEXT])
    return tokenizer.get_vocab()[END_OF_TEXT]


def _declared(tokenizer: Tokenizer, entry: Any) -> int | None:
    """The id of a token that a config gives as text, as a table with its text, as an id or as a list of ids."""
    match entry:
        case str(text) | {"content": str(text)}:
            return tokenizer.token_to_id(text)
        case int(index) | [int(index), *_] if 0 <= index < tokenizer.get_vocab_size():
            return index
    return None


def _added_around_text(tokenizer: Tokenizer) -> tuple[int | None, int | None]:
    """The tokens that the post-processor puts first and last, if it does."""
    one_token = Tokenizer(models.WordLevel({"a": 0}, "a")).encode("a")  # this tokenizer may know no such word
    encoding = tokenizer.post_process(one_token)
    first, last = (encoding.ids[place] if encoding.special_tokens_mask[place] else None for place in (0, -1))
    return first, last


def _first_by_name(tokenizer: Tokenizer) -> int | None:
    """The id of the first usual name for an end-of-text token that the tokenizer has."""
    return next((index for index in map(tokenizer.token_to_id, _END_OF_TEXT_NAMES) if index is not None), None)
