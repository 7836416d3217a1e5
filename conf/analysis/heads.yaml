# @package analysis.heads
# It takes axis, min_documents, fit_range and first_token from analysis.well.
{}
