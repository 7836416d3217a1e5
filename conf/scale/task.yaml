# @package _global_
# The default with task=. A run takes under a minute of one core.
# Under the standard recipe, RoPE would not learn three of the tasks in that time.
defaults:
  - override /recipe: fast
scale_name: task
model: {layers: 2, heads: 2, width: 64, context: 64, dropout: 0.0}  # a task sets the context to its longest example
steps: 600
batch_size: 32
optim: {lr: 3.0e-3, warmup_steps: 50}
trainer: {cpu_bf16: true}
validate_every: 60
validation_windows: 256
checkpoint_every: 200
evaluation: {max_windows: null, max_documents: null}
