# A penalty on the attention logits that grows with distance.
defaults: [rope, _self_]

name: alibi
controls: [rope]
scheme: alibi
