# What the three commands share.
defaults:
  - _self_
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

cache_dir: null  # null: $HROPE_CACHE, else ~/.cache/hrope

paths:  # local files for each corpus
  wikitext2: null
  openwebtext: null
  python_code: null
  python_stdlib: null
  text: null
  hub: null
  segmented: null

hydra:
  output_subdir: null
  run:
    dir: .
  help:
    footer: Change any key with key=value. Quote lists, as in 'key=[a,b]'.
