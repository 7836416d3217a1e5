# @package _global_
# The runs on text of hrope-benchmark. About a minute on a core.
defaults:
  - override /recipe: fast
scale_name: benchmark
model: {layers: 2, heads: 2, width: 64, context: 256, dropout: 0.0}
corpus: {tokenizer: bpe, vocab_size: 2048, max_tokens: 10_000_000}
steps: 800
batch_size: 4
optim: {lr: 3.0e-3, warmup_steps: 50}
trainer: {cpu_bf16: true}
validate_every: 80
validation_windows: 64
checkpoint_every: 200
evaluation: {min_pairs: 200, max_windows: 6, max_documents: 120}
