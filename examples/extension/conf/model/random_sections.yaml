defaults: [sections, _self_]

name: random_sections
controls: []
axes:
  section: {rule: random}
