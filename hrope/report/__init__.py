"""Figures, tables, the HTML report and wandb panels, all made from the results."""
