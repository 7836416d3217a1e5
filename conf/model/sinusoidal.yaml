# A fixed table of sines and cosines, added to the embeddings.
defaults: [rope, _self_]

name: sinusoidal
controls: [rope]
scheme: sinusoidal
