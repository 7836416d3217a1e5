# PaTH: each token applies a Householder-like transformation to the keys before it.
defaults: [hierarchical, _self_]

name: path
controls: [rope]
encoding: {_target_: hrope.encodings.Path, rank: 32, convolution: 3}
