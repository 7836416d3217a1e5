# `hierarchical` under nested indexing. Its indices restart at the true boundaries, so no random control is blind.
defaults: [hierarchical, _self_]

name: hierarchical_nested
indexing: nested
controls: [rope]
