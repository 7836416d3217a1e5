#!/usr/bin/env bash
# The atlas of docs/results.md: the quick start on nine corpora, in 125 runs. Stop it at any time and start it again.
# Usage: atlas.sh <folder with wikitext-2/, openwebtext/ and genres/>
set -euo pipefail
data=$1

prepare() {
  [[ -e stores/$1 ]] || ln -s "$(hrope-prepare scale=quick "${@:2}" | sed -n 's/^Store: //p')" "stores/$1"
}
train() {
  hrope-train -m scale=quick seed=0,1,2,3,4 run_root=runs/atlas probe_documents=0 logger=none "$@"
}
evaluate() {
  hrope-evaluate logger=none "out=reports/$1" "${@:2}"
}

# The paper's three corpora, with its controls, edits and shuffle.
mkdir -p stores
prepare python_stdlib corpus=python_stdlib
prepare wikitext2 corpus=wikitext2 "paths.wikitext2=$data/wikitext-2"
prepare openwebtext corpus=openwebtext "paths.openwebtext=$data/openwebtext"
train 'corpora=[stores/python_stdlib,stores/wikitext2,stores/openwebtext]' model=hierarchical,random_axial,periodic_axial,rope
evaluate paper 'runs=[runs/atlas/*-python_stdlib-*,runs/atlas/*-wikitext2-*,runs/atlas/*-openwebtext-*]' \
  'analysis=[loss,well,interventions,shuffle,substitution]'

# Added after we had seen those: does the control's depth across true boundaries come from its true sentence index?
train corpora=stores/python_stdlib model=random_axial model.axes.sentence.rule=constant run_root=runs/sentences
evaluate sentences 'runs=[runs/atlas/random_axial-python_stdlib-*,runs/sentences]' 'analysis=[loss,well]' \
  compare=model.axes.sentence.rule baseline=real

# Six further genres, with the random control alone.
for genre in meetings:auto novels-en:auto novels-fr:auto science:auto rfcs:markdown laws-de:markdown; do
  name=${genre%:*}
  prepare "$name" corpus=text "corpus.name=$name" "corpus.path=$data/genres/$name.jsonl.xz" "corpus.layout=${genre#*:}"
done
train corpora=stores model=hierarchical,random_axial
evaluate atlas 'runs=[runs/atlas/hierarchical-*,runs/atlas/random_axial-*]' 'analysis=[loss,well,corpus_stats]'
