# Paragraph boundaries at random. With rule=resampled their lengths follow the corpus's.
defaults: [hierarchical, _self_]

name: random_axial
controls: []
axes:
  paragraph: {rule: random}
