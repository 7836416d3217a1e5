# @package analysis.well
axis: paragraph
min_pairs: null  # in a cell; null: as the runs' scale says
min_documents: 10  # in a cell
fit_range: null  # K; null: max(3, floor(5 / top frequency))
estimator: exact  # or linear
displacements: null  # how many are measured; null: 16, or K's default if larger
resolve: 0.05  # for a gap that is not significant, the size that the advice aims at
first_token: drop  # of each window, in the within-query fit, since it is often an attention sink; or keep
