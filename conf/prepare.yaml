defaults:
  - _self_
  - common
  - recipe: standard  # a scale may choose another; it changes no store
  - corpus: wikitext2
  - scale: paper

dump: null  # a JSON Lines file to write the segments to

hydra:
  help:
    header: |
      Build a corpus store and show how the text was segmented. The scale decides the tokenizer.

        hrope-prepare corpus=text corpus.path=my_books/ dump=segments.jsonl
