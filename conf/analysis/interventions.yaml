# @package analysis.interventions
axis: paragraph
boundaries: 2  # merges, and splits, in each window
