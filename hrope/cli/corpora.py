# FORWARD
from hrope.cli.train import with_each_corpus as with_each_corpus
