# p-RoPE: only the fastest share p of RoPE's frequencies rotate.
defaults: [hierarchical, _self_]

name: p_rope
controls: [rope]
encoding: {_target_: hrope.encodings.PRope, p: 0.75, base: 10000}
