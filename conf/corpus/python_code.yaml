# Python files from GitHub, streamed up to max_tokens.
defaults: [text, _self_]

name: python_code
path: ${paths.python_code}
source: hub
id: codeparrot/codeparrot-clean
config: null
revision: null
layout: python
