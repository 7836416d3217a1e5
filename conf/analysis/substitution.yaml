# @package analysis.substitution
axis: paragraph
windows: 1  # of each document; null: all that max_windows allows
