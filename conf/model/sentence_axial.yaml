# The paragraph planes are not rotated.
defaults: [hierarchical, _self_]

name: sentence_axial
controls: []
axes:
  paragraph: {rule: none}
