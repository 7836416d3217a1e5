# @package _global_
# The published study on SLURM, with trainer.devices GPUs a node. It needs the `slurm` extra.
defaults:
  - paper
  - override /hydra/launcher: submitit_slurm
  - _self_

hydra:
  launcher:
    partition: null
    gpus_per_node: ${trainer.devices}
    nodes: ${trainer.num_nodes}
    tasks_per_node: ${trainer.devices}
    cpus_per_task: 8
    mem_gb: 32
    timeout_min: 240
    signal_delay_s: 120  # the time left to save a checkpoint
    max_num_timeout: 20  # how often a job that runs out of time is requeued
