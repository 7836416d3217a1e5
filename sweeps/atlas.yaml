# @package _global_
# What in a corpus sets the depth? 6 runs for each of corpora=<folder or list>, or of corpus=<list>.
# With a token clock, the control does not need its random labels to tell distance.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      scale: atlas
      recipe: fast
      model.axes.token.rule: reading_order
      seed: 0,1,2
      model: hierarchical,random_axial
