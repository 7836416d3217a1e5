# @package _global_
# About a minute on a CPU.
scale_name: demo
model: {layers: 2, heads: 2, width: 96, context: 256, dropout: 0.0}
corpus: {tokenizer: bpe, vocab_size: 2048, max_tokens: 2_000_000}
steps: 400
batch_size: 8
optim: {lr: 4.0e-3, warmup_steps: 30}
validate_every: 40
validation_windows: 32
probe_documents: 8
checkpoint_every: 200
evaluation: {min_pairs: 200, max_windows: 4, max_documents: 60}
