"""The released path of `open_store`, which gives the store that `CorpusDataModule` takes."""

from data_modules.build.cache import open_store

__all__ = ["open_store"]
