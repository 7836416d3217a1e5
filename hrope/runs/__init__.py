"""Run folders: how a run is named, what its folder holds, and how runs are listed and opened."""
