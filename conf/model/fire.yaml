# FIRE: a bias that a small MLP computes from the normalised log distance.
defaults: [hierarchical, _self_]

name: fire
controls: [rope]
encoding: {_target_: hrope.encodings.Fire, hidden: 32, c: 0.1, threshold: 512}
