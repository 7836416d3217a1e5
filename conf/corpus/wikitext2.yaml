# WikiText-2: a document is an article, a paragraph is a line.
defaults: [text, _self_]

name: wikitext2
path: ${paths.wikitext2}
source: wikitext
id: Salesforce/wikitext
config: wikitext-2-raw-v1
revision: null
