# Auto-2D-RoPE: each layer learns its own rows. compare=model sets it against rope_2d and random_rope_2d.
defaults: [hierarchical, _self_]

name: auto_2d
controls: [rope]
encoding: {_target_: hrope.encodings.Auto2d, base: 10000, gate_bias: 3}
