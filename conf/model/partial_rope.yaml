# Flat RoPE on the planes that `hierarchical` gives to tokens. The others are not rotated.
defaults: [hierarchical, _self_]

name: partial_rope
controls: []
axes:
  paragraph: {rule: none}
  sentence: {rule: none}
  token: {rule: reading_order}
