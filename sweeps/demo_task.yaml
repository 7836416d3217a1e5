# @package _global_
# A task on which structure pays, in about a minute: 2D-RoPE and RoPE learn to copy, and then copy longer paragraphs.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      task: copy
      steps: 400
      batch_size: 16
      validate_every: 400
      seed: 0,1,2,3,4
      model: rope_2d,rope
