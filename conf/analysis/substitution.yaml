# @package analysis.substitution
axis: paragraph
