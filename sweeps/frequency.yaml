# @package _global_
# Does the top paragraph frequency set the well's place? 18 runs.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      scale: laptop
      corpus: wikitext2
      model.axes.paragraph.top: 0.5,1,2
      seed: 0,1,2
      model: hierarchical,random_axial
