# @package corpus
# One of the corpora of +sweep=planted.
strength: 0.4
persistence: 0
paragraph_words: 12
