# @package _global_
# Does the whole method find what was planted, and nothing where nothing was? 60 runs.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      scale: planted
      corpus: planted
      seed: 0,1,2,3,4
      +planting: none,weak,strong,persistent,short,long
      model: hierarchical,random_axial
