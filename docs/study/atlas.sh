#!/usr/bin/env bash
# The atlas of docs/results.md and the study of calibrated bases: 87 runs. Stop it at any time and start it again.
# Usage: atlas.sh <folder with wikitext-2/, openwebtext/ and genres/> [further settings for hrope-train]
set -euo pipefail
data=$1 && shift

prepare() {
  [[ -e stores/$1 ]] || ln -s "$(hrope-prepare scale=atlas "${@:2}" | sed -n 's/^Store: //p')" "stores/$1"
}
mkdir -p stores
prepare python_stdlib corpus=python_stdlib
prepare wikitext2 corpus=wikitext2 "paths.wikitext2=$data/wikitext-2"
prepare openwebtext corpus=openwebtext "paths.openwebtext=$data/openwebtext"
for genre in meetings:auto novels-en:auto novels-fr:auto science:auto rfcs:markdown laws-de:markdown; do
  name=${genre%:*}
  prepare "$name" corpus=text "corpus.name=$name" "corpus.path=$data/genres/$name.jsonl.xz" "corpus.layout=${genre#*:}"
done

train() {
  hrope-train +sweep=atlas model.width=64 model.indexing=nested model.axes.token.rule=reading_order \
    'snapshots=[100,200,400,600,800]' probe_documents=0 logger=none \
    "$@"
}
train run_root=runs/atlas corpora=stores "$@"
nested=(run_root=runs/bases corpora=stores/python_stdlib model.axes.token.rule=real)
train "${nested[@]}" "$@"
train "${nested[@]}" model.axes.{paragraph,sentence,token}.base=auto "$@"
train run_root=runs/flat 'corpora=[stores/python_stdlib,stores/wikitext2,stores/openwebtext]' model=rope "$@"
train run_root=runs/larger corpora=stores/python_stdlib model.width=128 model.layers=2,4 "$@"

evaluate() {
  hrope-evaluate logger=none "out=reports/$1" "${@:2}"
}
over_steps=('analysis=[loss,well]' 'checkpoint=[200,400,800,last]' bootstrap_draws=0)
paper='runs/atlas/*-python_stdlib-*,runs/atlas/*-wikitext2-*,runs/atlas/*-openwebtext-*'
evaluate atlas runs=runs/atlas 'analysis=[loss,well,corpus_stats]'
evaluate steps runs=runs/atlas "${over_steps[@]}"
evaluate bases runs=runs/bases "${over_steps[@]}" 'compare=[model.axes.paragraph.base,model.axes.sentence.base,model.axes.token.base]'
evaluate paper "runs=[$paper]" 'analysis=[well,interventions,shuffle,substitution]'
evaluate flat "runs=[$paper,runs/flat]" 'analysis=[loss]'
evaluate larger 'runs=[runs/atlas/*-python_stdlib-*,runs/larger]' 'analysis=[loss,well]' bootstrap_draws=0
