# A learned table, added to the embeddings.
defaults: [rope, _self_]

name: learned
controls: [rope]
scheme: learned
