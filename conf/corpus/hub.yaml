# Any data set of the Hugging Face Hub: give corpus.id.
defaults: [text, _self_]

name: hub
path: ${paths.hub}
source: hub
id: null
config: null
revision: null
