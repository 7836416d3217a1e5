# For `wandb sweep sweeps/wandb/sweep.yaml`, then `wandb agent <id>`.
project: hrope
method: grid
metric: {name: val_loss, goal: minimize}
parameters:
  scale: {value: laptop}
  corpus: {value: python_stdlib}
  model: {values: [hierarchical, random_axial]}
  seed: {values: [0, 1, 2]}
command:
  - ${env}
  - hrope-train
  - ${args_no_hyphens}  # Hydra rejects --key=value
