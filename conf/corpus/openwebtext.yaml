# OpenWebText, streamed up to max_tokens.
defaults: [text, _self_]

name: openwebtext
path: ${paths.openwebtext}
source: hub
id: Skylion007/openwebtext
config: null
revision: null
layout: blank_lines
