# @package _global_
# Seconds, for tests.
scale_name: tiny
model: {layers: 2, heads: 2, width: 32, context: 256, dropout: 0.0}
corpus: {tokenizer: bpe, vocab_size: 512, max_tokens: 200_000}
steps: 20
batch_size: 4
optim: {lr: 5.0e-3, warmup_steps: 4}
validate_every: 2
validation_windows: 16
probe_documents: 0
checkpoint_every: 10
evaluation: {min_pairs: 20, max_windows: 2, max_documents: 60}
