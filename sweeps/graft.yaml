# @package _global_
# Does a pretrained model use a paragraph axis that it is given? True labels, random ones and unrotated planes: 9 runs.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      graft: EleutherAI/pythia-70m
      corpus: python_stdlib
      scale: graft
      seed: 0,1,2
      model: hierarchical,random_axial,sentence_axial
