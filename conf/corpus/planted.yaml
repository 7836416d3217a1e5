# Synthetic paragraphs, each with a topic. Only the coordinate marks their boundaries.
defaults: [text, _self_]

name: planted
path: null
source: planted
separators: drop
strength: 0.4  # the chance that a word is drawn from its paragraph's topic
persistence: 0  # the chance that the next paragraph keeps the topic
paragraph_words: 24  # on average
