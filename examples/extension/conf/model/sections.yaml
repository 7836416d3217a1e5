# A fourth axis. WikiText and Markdown supply its labels from their headings.
defaults: [hierarchical, _self_]

name: sections
controls: [random_sections]
axes:
  token: {share: 0.25}
  section: {share: 0.25, base: 100, top: 1, rule: real}
