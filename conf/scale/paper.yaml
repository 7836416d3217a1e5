# @package _global_
# The published size. Meant for a GPU.
scale_name: paper
model: {layers: 8, heads: 8, width: 512, context: 1024, dropout: 0.1}
corpus: {tokenizer: gpt2, vocab_size: 4096, max_tokens: 100_000_000}
steps: 5000
batch_size: 16
optim: {lr: 6.0e-4, warmup_steps: 200}
validate_every: 250
validation_windows: 256
checkpoint_every: null  # every five minutes
evaluation: {min_pairs: 2000, max_windows: 16, max_documents: 500}
trainer: {cpu_bf16: true}
