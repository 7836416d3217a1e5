name: tensorboard  # to see all runs: tensorboard --logdir runs
