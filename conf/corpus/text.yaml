# Your own files. The other corpora start from this one. The scale gives the tokenizer and max_tokens.
name: text
source: text
path: ${paths.text}  # a file, folder or glob
store: null  # a prepared store, in place of all the rest
column: null  # of the text or the chat, in tables; page.text is a nested one; [a,b] makes each a paragraph
header: null  # its line in a CSV or TSV file; 0: there is none
quoting: auto  # csv; or none, where quotes are text
encoding: null  # of the files that are not Unicode
layout: auto  # blank_lines, lines, indented, markdown, python, wikitext, code, chat, sentence_lines
sentences: punkt  # trained on the corpus; or punkt_tab, NLTK's English model
headings: paragraph  # attach, drop
separators: keep  # drop
max_document_mb: 50  # a longer text is cut
workers: null
