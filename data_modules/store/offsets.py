# FORWARD
from data_modules.store.tokens import WordCache as WordCache
from data_modules.store.tokens import chunks as chunks
from data_modules.store.tokens import tokens_with_offsets as tokens_with_offsets
