# CoPE: a key's position is the number of keys that the query counts since it.
defaults: [hierarchical, _self_]

name: cope
controls: [rope]
encoding: {_target_: hrope.encodings.Cope, positions: 64}
