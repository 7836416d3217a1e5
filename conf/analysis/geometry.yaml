# @package analysis.geometry
phrases: null  # a file with one phrase a line; null: our twenty
phrase_tokens: 8  # each phrase is cut to this length
prefix: null  # the text before each phrase; null: ours
prefix_tokens: 10
pooling: last  # or mean, over a phrase's tokens
reach: null  # the largest displacement; null: 600, or the axis's range in the corpus
points: 251  # from a sixth of the reach to all of it
layer: null  # the one in the tables and the Gram figure; null: the middle one
ladders: 20
perturbation: 0.1  # the deviation of each log frequency in those ladders
