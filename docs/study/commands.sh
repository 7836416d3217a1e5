#!/usr/bin/env bash
# The study of docs/results.md: 42 runs at scale=laptop. Stop it at any time and start it again.
# Usage: commands.sh <folder of the WikiText-2 files> <file of OpenWebText documents>
set -euo pipefail
train() {
  hrope-train -m scale=laptop seed=0,1,2 logger=none hydra/launcher=joblib hydra.launcher.n_jobs=2 "$@"
}
wiki=(corpus=wikitext2 "paths.wikitext2=$1")

train run_root=runs/main model=hierarchical,random_axial,rope corpus=wikitext2,openwebtext,python_stdlib \
  "paths.wikitext2=$1" "paths.openwebtext=$2"
train run_root=runs/variants "${wiki[@]}" model=hierarchical,random_axial model.indexing=global
train run_root=runs/variants "${wiki[@]}" model=hierarchical model.axes.paragraph.top=0.5,2
train run_root=runs/variants "${wiki[@]}" model=periodic_axial

# Every statistical setting is the default.
hrope-evaluate runs=runs/main out=reports/main logger=none analysis.corpus_stats.embeddings=true \
  'analysis=[loss,well,interventions,dose,shuffle,substitution,corpus_stats]'
hrope-evaluate 'runs=[runs/main/*-wikitext2-*,runs/variants]' out=reports/variants logger=none 'analysis=[loss,well,dose]'
