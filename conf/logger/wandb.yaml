name: wandb
project: hrope
entity: null
mode: auto  # online if you are logged in, else offline
tags: []
