# PoPE: a channel's magnitude is its content, and its phase is its position.
defaults: [hierarchical, _self_]

name: pope
controls: [rope]
encoding: {_target_: hrope.encodings.Pope, base: 10000}
