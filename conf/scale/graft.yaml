# @package _global_
# For graft=<model>, which gives the shape and the tokenizer. With pythia-70m, eight minutes on a core.
scale_name: graft
model: {context: 512}
corpus: {max_tokens: 10_000_000}
steps: 100
batch_size: 2
optim: {lr: 1.0e-3, warmup_steps: 10}
validate_every: 10
validation_windows: 8
probe_documents: 0
checkpoint_every: 20
evaluation: {min_pairs: 200, max_windows: 1, max_documents: 60}
