# @package corpus
# One of the corpora of +sweep=planted.
strength: 0.8
persistence: 0
