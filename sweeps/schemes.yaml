# @package _global_
# Every position scheme on one corpus: 18 runs.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      scale: laptop
      corpus: wikitext2
      seed: 0,1,2
      model: hierarchical,rope,nope,alibi,learned,sinusoidal
