# @package _global_
# GPT-2 small's shape, on 2.6 billion tokens.
scale_name: 125m
model: {layers: 12, heads: 12, width: 768, context: 1024, dropout: 0.0}
corpus: {tokenizer: gpt2, vocab_size: 4096, max_tokens: 3_000_000_000}
steps: 10000
batch_size: 256
optim: {lr: 6.0e-4, warmup_steps: 500}
validate_every: 500
validation_windows: 512
checkpoint_every: null  # every five minutes
evaluation: {min_pairs: 2000, max_windows: 16, max_documents: 500}
activation_checkpointing: auto
trainer: {cpu_bf16: true}
