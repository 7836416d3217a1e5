# @package _global_
# The quick start: a small model with the fast recipe. Two minutes on a core.
defaults:
  - override /recipe: fast
scale_name: quick
model: {layers: 2, heads: 2, width: 64, context: 512, dropout: 0.0}
corpus: {tokenizer: bpe, vocab_size: 4096, max_tokens: 10_000_000}
steps: 1000
batch_size: 4
optim: {lr: 3.0e-3, warmup_steps: 50}
validate_every: 100
validation_windows: 32
probe_documents: 8
checkpoint_every: 200
evaluation: {min_pairs: 200, max_windows: 3, max_documents: 120}
