# @package _global_
# Does the gap grow with the model? 18 runs; add scale=1b for more.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      scale: laptop,paper,125m
      corpus: openwebtext
      seed: 0,1,2
      model: hierarchical,random_axial
