# @package _global_
# What in a corpus sets the depth? 6 runs for each of corpora=<folder or list>, or of corpus=<list>.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      scale: atlas
      recipe: fast
      seed: 0,1,2
      model: hierarchical,random_axial
