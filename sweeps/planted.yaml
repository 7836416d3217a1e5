# @package _global_
# Does the whole method find what was planted, and nothing where nothing was? 60 runs.
# A planted paragraph is one sentence, so a sentence index or a nested one would show the control the true boundaries.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      scale: planted
      corpus: planted
      model.indexing: global
      model.axes.sentence.rule: none
      seed: 0,1,2,3,4
      +planting: none,weak,strong,persistent,short,long
      model: hierarchical,random_axial
