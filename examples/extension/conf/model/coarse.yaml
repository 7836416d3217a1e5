defaults: [hierarchical, _self_]

name: coarse
controls: [hierarchical]
axes:
  paragraph:
    rule: {_target_: my_ideas.every_few_paragraphs, size: 2}
