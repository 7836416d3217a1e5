# @package analysis.heads
# It fits wells by the settings of analysis.well.
{}
