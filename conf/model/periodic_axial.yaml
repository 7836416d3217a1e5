# Paragraph boundaries on a fixed grid.
defaults: [hierarchical, _self_]

name: periodic_axial
controls: []
axes:
  paragraph: {rule: periodic}
