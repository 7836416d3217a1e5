# The control of `rope_2d`: all its coordinates come from paragraph boundaries at random.
defaults: [rope_2d, _self_]

name: random_rope_2d
controls: []
axes:
  paragraph: {rule: random}
