#!/usr/bin/env bash
# The leaderboard of docs/leaderboard.md, an encoding at a time, and its question about PaTH. Stop it at any time and start it again.
# Usage: leaderboard.sh [parts: names of models, or convolution]
set -euo pipefail

for part in ${@:-convolution hierarchical hierarchical_nested rope_2d nope alibi t5 fire p_rope pope fox cope path}; do
  case $part in
    convolution)
      export PYTHONPATH=$(dirname "$0")${PYTHONPATH:+:$PYTHONPATH}
      hrope-benchmark encoding=hrope.encodings.Path,convolutions.ConvFox,convolutions.ConvRope model=fox \
        +model.encoding.convolution=1,3 task=flip_flop corpus=null model.layers=1 out=reports/convolution ;;
    *) hrope-benchmark "model=$part" "out=reports/leaderboard/$part" ;;
  esac
done
