# @package analysis.interventions
axis: paragraph
boundaries: 1  # merges, and splits, in each window
