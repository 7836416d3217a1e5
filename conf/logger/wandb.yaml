name: wandb
project: null  # null: wandb's own setting, such as WANDB_PROJECT, or else hrope
entity: null
mode: auto  # wandb's own setting, and offline unless you are logged in; or online, offline
tags: []
