# @package analysis.embeddings
{}
