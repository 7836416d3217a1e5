# RNoPE: RoPE in a sliding window, and in each fourth layer no position signal and no window.
defaults: [hierarchical, _self_]

name: rnope
controls: [rope]
encoding: {_target_: hrope.encodings.Rnope, window: null, base: 10000, attention_scale: 0.1}  # null: half the context
