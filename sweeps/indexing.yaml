# @package _global_
# How much of the well comes from nested indexing? 12 runs.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      scale: laptop
      corpus: wikitext2
      model.indexing: nested,global
      seed: 0,1,2
      model: hierarchical,random_axial
