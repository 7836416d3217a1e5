# @package _global_
# The standard recipe's loss in half the steps. Nothing here changes how attention depends on position.
recipe_name: fast
model: {activation: relu2, zero_init: true}
optim:
  schedule: linear
  stable_fraction: 0.4
  final_lr_fraction: 0.0
  muon: {rate: 2, adamw_rate: 5, momentum: 0.85, iterations: 5}  # the learning rates are multiples of optim.lr
