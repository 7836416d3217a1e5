# @package _global_
# The main comparison at a size for a CPU: 9 runs.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      scale: laptop
      corpus: wikitext2
      seed: 0,1,2
      model: hierarchical,random_axial,rope
