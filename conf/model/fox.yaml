# FoX: forget gates in attention, and no other position signal.
defaults: [hierarchical, _self_]

name: fox
controls: [rope]
encoding: {_target_: hrope.encodings.Fox, gate_bias: 0.0}
