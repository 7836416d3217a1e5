# @package analysis.dose
axis: paragraph
boundaries: 1  # in each window
displacements: 12
