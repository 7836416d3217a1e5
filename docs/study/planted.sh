#!/usr/bin/env bash
# The planted study of docs/results.md: 60 runs of half a minute. Stop it at any time and start it again.
set -euo pipefail
hrope-train -m +sweep=planted run_root=runs/planted logger=none
hrope-evaluate runs=runs/planted out=reports/planted logger=none 'analysis=[loss,well,shuffle,corpus_stats]' \
  compare=corpus 'baseline="strength=0.4, persistence=0, paragraph_words=24"'
