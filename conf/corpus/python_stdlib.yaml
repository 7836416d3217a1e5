# The interpreter's own library. It needs no download.
defaults: [text, _self_]

name: python_stdlib
path: ${paths.python_stdlib}
source: stdlib
layout: python
