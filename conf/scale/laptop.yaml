# @package _global_
# Minutes on a CPU.
scale_name: laptop
model: {layers: 4, heads: 2, width: 128, context: 512, dropout: 0.0}
corpus: {tokenizer: bpe, vocab_size: 4096, max_tokens: 10_000_000}
steps: 800
batch_size: 4
optim: {lr: 3.0e-3, warmup_steps: 50}
validate_every: 80
validation_windows: 64
probe_documents: 6
checkpoint_every: 100
evaluation: {min_pairs: 200, max_windows: 3, max_documents: 120}
trainer: {cpu_bf16: true}
