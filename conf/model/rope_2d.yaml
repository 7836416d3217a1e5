# 2D-RoPE: half of a head rotates by the paragraph, and half by the index in that paragraph.
defaults: [hierarchical, _self_]

name: rope_2d
controls: [random_rope_2d, rope]
encoding: {_target_: hrope.encodings.Rope2d, base: 100}
