# @package analysis.corpus_stats
embeddings: false  # true adds three statistics; it needs the pretrained extra and a download
