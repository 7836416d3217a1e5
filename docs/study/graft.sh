#!/usr/bin/env bash
# The graft of docs/pretrained.md: nine runs on pythia-70m and Python source. Stop it at any time and start it again.
set -euo pipefail
hrope-train +sweep=graft run_root=runs/graft probe_documents=0 logger=none
hrope-evaluate runs=runs/graft out=reports/graft logger=none 'analysis=[loss,well,interventions]'
