# @package _global_
# A billion parameters, on 21 billion tokens.
scale_name: 1b
model: {layers: 18, heads: 16, width: 2048, context: 2048, dropout: 0.0}
corpus: {tokenizer: gpt2, vocab_size: 4096, max_tokens: 21_000_000_000}
steps: 40000
batch_size: 256
optim: {lr: 3.0e-4, warmup_steps: 1000}
validate_every: 1000
validation_windows: 512
checkpoint_every: null  # every five minutes
evaluation: {min_pairs: 2000, max_windows: 8, max_documents: 500}
activation_checkpointing: auto
trainer: {cpu_bf16: true}
