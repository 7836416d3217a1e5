# The other models start from this one. The scale gives layers, heads, width, context and dropout.
name: hierarchical
scheme: rotary
indexing: global  # or nested, an ablation: sentences count from their paragraph, and tokens from their sentence
controls: [random_axial, periodic_axial, sentence_axial, rope, partial_rope]
axes:  # share: of a head's pairs of channels, or planes; frequencies: top * base ** (-k / planes)
  paragraph: {share: 0.25, base: 100, top: 1, rule: real, learnable: false}
  sentence: {share: 0.25, base: 100, top: 1, rule: auto, learnable: false}  # auto: real, unless sentences are paragraphs
  token: {share: 0.5, base: 10000, top: 1, rule: auto, learnable: false}  # auto: it counts on across packed documents
