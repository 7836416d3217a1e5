# @package _global_
# A finding in a minute or two: 6 short runs on a planted corpus whose paragraphs matter much.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      scale: planted
      recipe: fast
      steps: 100
      corpus: planted
      corpus.strength: 0.8
      probe_documents: 0
      seed: 0,1,2
      model: hierarchical,random_axial
