#!/usr/bin/env bash
# The pretrained models of docs/pretrained.md. Usage: pretrained.sh <folder of the raw WikiText-2 files>
set -euo pipefail
here=$(dirname "$0")
evaluate() {
  hrope-evaluate logger=none "out=reports/$1" "pretrained=$2" "${@:3}"
}
smol=HuggingFaceTB/SmolLM2-135M

evaluate smollm2 $smol 'analysis=[geometry]'
evaluate pythia EleutherAI/pythia-70m 'analysis=[geometry,well,shuffle]' corpus=wikitext2 "corpus.path=$1"
evaluate gpt2 openai-community/gpt2 'analysis=[embeddings]'

# What sets the agreement between phrases? Each of these changes one thing.
agreement() {
  evaluate "agreement_$1" $smol 'analysis=[geometry]' analysis.geometry.points=11 "${@:2}"
}
agreement default
agreement code_prefix 'analysis.geometry.prefix=for name in sorted(files): print(name, len(name))'
agreement short_prefix analysis.geometry.prefix_tokens=1
agreement mean_pooling analysis.geometry.pooling=mean
agreement same_ending "analysis.geometry.phrases=$here/same_ending.txt"
agreement one_template "analysis.geometry.phrases=$here/one_template.txt"
