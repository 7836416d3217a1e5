#!/usr/bin/env bash
# Does a win on text last? The trial's runs on Python, at budgets that triple. Stop it at any time and start it again.
# Add budgets until RoPE saves 0.5 nats on a repeated passage, or until the next would take the whole past two hours.
# Usage: longer.sh [steps]
set -euo pipefail
budgets=(800 2400 7200)

train() {
  hrope-train -m corpus=python_stdlib scale=benchmark seed=0,1,2,3 run_root=runs/longer probe_documents=0 logger=none "$@"
}
# Each encoding has the setting and the learning rate that its trial chose at 800 steps.
for steps in "${@:-${budgets[@]}}"; do
  train "steps=$steps" model=rope model.axes.token.base=1000
  train "steps=$steps" model=hierarchical model.axes.token.base=100
  train "steps=$steps" model=t5
done
hrope-evaluate runs=runs/longer out=reports/longer logger=none 'analysis=[loss,retrieval]' checkpoint=last trend=steps baseline=rope
