# Stick-breaking attention: the nearest keys take their shares first.
defaults: [hierarchical, _self_]

name: stick_breaking
controls: [rope]
encoding: {_target_: hrope.encodings.StickBreaking}
