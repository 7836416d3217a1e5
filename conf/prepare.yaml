defaults:
  - _self_
  - common
  - corpus: wikitext2
  - scale: paper

dump: null  # a JSON Lines file to write the segments to

hydra:
  help:
    header: |
      Build a corpus store and show how the text was segmented. The scale decides the tokenizer.

        hrope-prepare corpus=text corpus.path=my_books/ dump=segments.jsonl
