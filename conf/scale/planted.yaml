# @package _global_
# Half a minute on a core, for corpus=planted.
scale_name: planted
model: {layers: 2, heads: 2, width: 64, context: 128, dropout: 0.0}
corpus: {tokenizer: bpe, vocab_size: 512, max_tokens: null}
steps: 400
batch_size: 16
optim: {lr: 4.0e-3, warmup_steps: 30}
validate_every: 40
validation_windows: 64
probe_documents: 4
checkpoint_every: 200
evaluation: {min_pairs: 200, max_windows: 4, max_documents: 60}
