# T5's learned bias for each head and bucket of distances.
defaults: [hierarchical, _self_]

name: t5
controls: [rope]
encoding: {_target_: hrope.encodings.T5, buckets: 32, max_distance: 128, scale: 8}
