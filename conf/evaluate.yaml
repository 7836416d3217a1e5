defaults:
  - _self_
  - common
  - analysis: [loss, well, interventions, dose, shuffle, substitution, corpus_stats, heads, task]
  - corpus: null  # each run's own
  - logger: wandb

runs: null  # a folder or glob, or a list of them; null: runs/
pretrained: null  # a Hub id or folder of a transformers model
pretrained_context: 512  # the length of its windows
out: reports/latest
split: test  # validation, both
checkpoint: auto  # last, or best if any run has overfitted. Or a step; all, or a list of steps, adds the results against the step
compare: null  # a setting in which the runs differ, such as model.indexing
trend: null  # steps, scale or model.width: does each gap grow or shrink with it?
baseline: null  # the value that the others are set against; null: the default, or else the lowest. Among models, rope
tune: null  # a setting such as optim.lr, or a list: each model is taken at the value with its lowest validation loss
margin: {loss: 0.02, accuracy: 0.05}  # a difference within these is "equivalent"; the loss is in nats a token
labels: null  # your names for models, corpora and values, as in 'labels={hierarchical:Ours,nested:Nested}'
max_windows: null  # of each document; null: as the runs' scale says; or all
max_documents: null
bootstrap_draws: 2000
seed: 0  # of the bootstrap
device: auto
workers: null
allow_code: false  # may a run import the outside encoding or label rule that it names?

hydra:
  help:
    header: |
      Measure finished runs and write report.html, results.csv and the figures.

        evaluate.py runs=runs/
        evaluate.py runs=runs/ 'analysis=[loss,well]' compare=model.indexing checkpoint=all
        evaluate.py runs=runs/ analysis=loss tune=optim.lr
        evaluate.py runs=runs/ analysis=loss trend=steps
        evaluate.py runs=runs/ 'analysis=[well,shuffle]' analysis.well.min_pairs=500 out=reports/mine
