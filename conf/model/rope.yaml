# Ordinary RoPE over reading order.
defaults: [hierarchical, _self_]

name: rope
controls: []
axes:
  paragraph: {share: 0, rule: none}
  sentence: {share: 0, rule: none}
  token: {share: 1, rule: reading_order}
