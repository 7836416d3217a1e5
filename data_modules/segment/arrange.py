"""What happens to headings and to the whitespace between paragraphs."""

from dataclasses import replace

from data_modules.document import Document, Paragraph


def arrange_headings(document: Document, policy: str) -> Document:
    if policy == "paragraph":
        return document
    if policy == "drop":
        return replace(document, paragraphs=[p for p in document.paragraphs if p.kind != "heading"])
    groups: list[list[Paragraph]] = []
    for paragraph in document.paragraphs:
        if not groups or groups[-1][-1].kind != "heading":
            groups.append([])
        groups[-1].append(paragraph)
    return replace(document, paragraphs=[_join(group) for group in groups])


def _join(group: list[Paragraph]) -> Paragraph:
    labels = {axis: [v for p in group for v in p.sentence_labels(axis)] for axis in group[-1].labels}
    return Paragraph([sentence for p in group for sentence in p.sentences], labels=labels)


def arrange_separators(document: Document, policy: str) -> Document:
    """With `drop`, a paragraph ends like any sentence: in a space, or for code in one newline."""
    if policy == "keep":
        return document
    ending = "\n" if document.layout == "python" else " "
    paragraphs = [
        replace(p, sentences=[s.rstrip() + ending if s.endswith("\n") else s for s in p.sentences])
        for p in document.paragraphs
    ]
    return replace(document, paragraphs=paragraphs)
