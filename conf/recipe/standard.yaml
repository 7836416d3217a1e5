# @package _global_
# The published way of training: AdamW with a cosine decay.
recipe_name: standard
model: {activation: gelu, zero_init: false}
optim: {schedule: cosine, stable_fraction: 0.0, final_lr_fraction: 0.1, muon: null}
