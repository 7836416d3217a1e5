# @package analysis.shuffle
# It fits wells by the settings of analysis.well.
permutations: 3
