# A penalty on the scores that grows with distance.
defaults: [rope, _self_]

name: alibi
controls: [rope]
scheme: alibi
