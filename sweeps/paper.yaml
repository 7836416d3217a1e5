# @package _global_
# The published study: 45 runs.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      scale: paper
      corpus: wikitext2,openwebtext,python_code
      seed: 0,1,2
      model: hierarchical,random_axial,periodic_axial,sentence_axial,rope
