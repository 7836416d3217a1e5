# BiPE: a learned vector for the index in the sentence, and RoPE by the sentence's index.
defaults: [hierarchical, _self_]

name: bipe
controls: [random_bipe, rope]
encoding: {_target_: hrope.encodings.Bipe, base: 10000}
