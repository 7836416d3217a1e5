# @package analysis.length
factor: 4  # times the training context
