# @package _global_
# For +sweep=atlas: with recipe=fast, long enough for the well to form. Five minutes on a core.
scale_name: atlas
model: {layers: 2, heads: 2, width: 128, context: 512, dropout: 0.0}
corpus: {tokenizer: bpe, vocab_size: 4096, max_tokens: 10_000_000}
steps: 1200
batch_size: 4
optim: {lr: 3.0e-3, warmup_steps: 50}
validate_every: 120
validation_windows: 64
probe_documents: 8
checkpoint_every: 200
evaluation: {min_pairs: 200, max_windows: 3, max_documents: 120}
