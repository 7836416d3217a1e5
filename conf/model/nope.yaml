# No position signal but the causal mask.
defaults: [rope, _self_]

name: nope
controls: [rope]
scheme: none
