# The control of `bipe`: all its coordinates come from sentence boundaries at random.
defaults: [bipe, _self_]

name: random_bipe
controls: []
axes:
  sentence: {rule: random}
