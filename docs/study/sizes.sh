#!/usr/bin/env bash
# The paper's study on WikiText-2 at three sizes, in 16 runs. Stop it at any time and start it again.
# Usage: sizes.sh <folder of the WikiText-2 files> [further settings of hrope-train]
set -euo pipefail
shared=(corpus=wikitext2 "paths.wikitext2=$1" scale=laptop recipe=fast run_root=runs/sizes probe_documents=0 logger=none)
further=("${@:2}")

train() {
  hrope-train -m model=hierarchical,random_axial "${shared[@]}" "$@" "${further[@]}"
}
# Every step has 2,048 tokens. The largest size has the paper's number of layers and its context.
train model.layers=2 model.width=64 steps=1000 seed=0,1,2
train model.layers=4 model.width=128 steps=4000 seed=0,1,2
train model.layers=8 model.width=128 steps=4000 model.context=1024 batch_size=2 seed=0,1

hrope-evaluate runs=runs/sizes out=reports/sizes logger=none 'analysis=[loss,well,interventions,substitution,retrieval]' \
  'trend=[model.layers,model.width,model.context,batch_size,steps]'
