# HoPE: RoPE without the frequencies that make less than a full turn in a training window.
defaults: [hierarchical, _self_]

name: hope
controls: [rope]
encoding: {_target_: hrope.encodings.Hope, base: 10000}
