# @package analysis.dose
axis: paragraph
boundaries: 1  # in each window
displacements: 12
windows: 1  # of each document; null: all that max_windows allows
