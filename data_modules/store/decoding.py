# FORWARD
from data_modules.store.tokens import token_texts as token_texts
