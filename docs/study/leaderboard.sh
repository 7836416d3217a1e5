#!/usr/bin/env bash
# The leaderboard of docs/leaderboard.md, in six parts, and its question about PaTH. Stop it at any time and start it again.
# Usage: leaderboard.sh [parts: copy address table flip_flop count python_stdlib convolution]
set -euo pipefail
models=hierarchical,hierarchical_nested,rope_2d,nope,alibi,t5,fire,p_rope,pope,fox,cope,path

for part in ${@:-convolution copy address table flip_flop count python_stdlib}; do
  case $part in
    convolution)
      export PYTHONPATH=$(dirname "$0")${PYTHONPATH:+:$PYTHONPATH}
      hrope-benchmark encoding=hrope.encodings.Path,convolutions.ConvFox,convolutions.ConvRope model=fox \
        +model.encoding.convolution=1,3 task=flip_flop corpus=null model.layers=1 out=reports/convolution ;;
    python_stdlib) hrope-benchmark "model=$models" task=null "out=reports/leaderboard/$part" ;;
    *) hrope-benchmark "model=$models" "task=$part" corpus=null "out=reports/leaderboard/$part" ;;
  esac
done
