# Documents that are already segmented, in the format of dump=.
defaults: [text, _self_]

name: segmented
path: ${paths.segmented}
source: segmented
