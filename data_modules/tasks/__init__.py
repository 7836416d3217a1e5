"""Small synthetic tasks on which position decides. A task is one function, from a generator and a size to an example.

The built-in tasks use ASCII codes as their token ids, so that an example can be read.
"""

from collections.abc import Callable, Sequence

from numpy.random import Generator

from hrope.core.errors import HropeError, unknown_choice
from hrope.core.plugins import Plugin

Drawn = tuple[Sequence[Sequence[int]], Sequence[int]]  # paragraphs of token ids, and the positions of the answers
TaskFunction = Callable[[Generator, int], Drawn]


def _paragraph(rng: Generator, alphabet: int, length: int) -> list[int]:
    """A bar, and then `length` random letters from the first `alphabet` letters."""
    return [ord("|"), *(ord("a") + rng.integers(alphabet, size=length)).tolist()]


def address(rng: Generator, size: int) -> Drawn:
    """Name the first letter of the paragraph k back: `|fa|kcc|b|pe|ah|dmo?2a6f1d`.

    Six paragraphs have 1 to 6 letters for each unit of size. A last paragraph asks for three of them by distance.
    """
    paragraphs = [_paragraph(rng, 16, length) for length in rng.integers(1, 6 * size + 1, size=6)]
    questions = [ord("?")]
    for back in rng.permutation(len(paragraphs))[:3] + 1:
        questions += [ord(str(back)), paragraphs[-back][1]]
    start = sum(map(len, paragraphs))
    return [*paragraphs, questions], range(start + 2, start + len(questions), 2)


def copy(rng: Generator, size: int) -> Drawn:
    """Copy a paragraph, which has 9 to 16 letters for each unit of size: `|abdca|abdca`.

    There are only four letters, so a model cannot find its place in the original by the last letter alone.
    """
    length = int(rng.integers(8 * size, 16 * size)) + 1
    paragraph = _paragraph(rng, 4, length)
    return [paragraph, paragraph], range(length + 2, 2 * length + 2)


def count(rng: Generator, size: int) -> Drawn:
    """Keep two counters (after Golovneva et al. 2024): `Aa.Bba.x2b.y2Aax1`.

    `A` sets the first counter to zero, `a` adds one to it, and `x` asks for its value. The second has `B`, `b` and `y`.
    Both are set at the start, and a paragraph begins wherever one is set. The dots between grow with the size.
    """
    values = [0, 0]
    paragraphs = [[ord("A")], [ord("B")]]
    answers = []
    actions = [*rng.choice(["set", "add", "ask"], 15, p=[0.15, 0.6, 0.25]), "ask"]
    counters = rng.integers(2, size=len(actions))
    for action, counter, dots in zip(actions, counters, rng.integers(3 * size - 1, size=len(actions)), strict=True):
        if action == "set" or (action == "add" and values[counter] == 9):
            values[counter] = 0
            paragraphs.append([ord("AB"[counter])])
        elif action == "add":
            values[counter] += 1
            paragraphs[-1].append(ord("ab"[counter]))
        else:
            paragraphs[-1] += [ord("xy"[counter]), ord(str(values[counter]))]
            answers.append(sum(map(len, paragraphs)) - 1)
        paragraphs[-1] += [ord(".")] * dots
    return paragraphs, answers


def flip_flop(rng: Generator, size: int) -> Drawn:
    """Write, ignore and read one bit (Liu et al. 2023): `w1i0i1r1w0i1r0`. A read is followed by the last written bit.

    There are 24 instructions for each unit of size, a paragraph each. A larger example has no more writes and reads,
    so the gaps between them grow.
    """
    return draw_flip_flop(rng, 24 * size, 0.2 / size)


def draw_flip_flop(rng: Generator, length: int, share: float) -> Drawn:
    """`length` instructions, from a write to a read. Between those, writes and reads each have the given share."""
    instructions = ["w", *rng.choice(["w", "r", "i"], length - 2, p=[share, share, 1 - 2 * share]), "r"]
    paragraphs = []
    answers = []
    for place, bit in enumerate(rng.integers(2, size=length)):
        instruction = instructions[place]
        if instruction == "w":
            stored = bit
        if instruction == "r":
            bit = stored
            answers.append(2 * place + 1)
        paragraphs.append([ord(instruction), ord(str(bit))])
    return paragraphs, answers


def recall(rng: Generator, size: int) -> Drawn:
    """Give each key's last value (after Arora et al. 2023): `b3.c1b7..a2.?c1b7a2`.

    Four keys get a digit, and two of them get another later. Each assignment is a paragraph, and the dots after it
    make it three tokens long on average, for each unit of size. A last paragraph asks for all four keys. Were
    they drawn from more letters, only lucky seeds would learn the task in the steps of `scale=task`.
    """
    keys = (ord("a") + rng.permutation(4)).tolist()
    assigned = rng.permutation(keys + keys[:2]).tolist()
    digits = (ord("0") + rng.integers(10, size=len(assigned))).tolist()
    dots = rng.integers(6 * size - 3, size=len(assigned))
    paragraphs = [[key, digit, *[ord(".")] * count] for key, digit, count in zip(assigned, digits, dots, strict=True)]
    last_digit = dict(zip(assigned, digits, strict=True))
    questions = [ord("?")]
    for key in rng.permutation(keys).tolist():
        questions += [key, last_digit[key]]
    start = sum(map(len, paragraphs))
    return [*paragraphs, questions], range(start + 2, start + len(questions), 2)


def table(rng: Generator, size: int) -> Drawn:
    """Repeat the row two above, in a ragged table: `|cab|ddacb|bca|ddacb`.

    Two to four rows have 3 to 8 letters for each unit of size, and a last row is the answer.
    """
    rows = [_paragraph(rng, 4, length) for length in rng.integers(3 * size, 8 * size + 1, rng.integers(2, 5))]
    start = sum(map(len, rows))
    return [*rows, rows[-2]], range(start + 1, start + len(rows[-2]))


TASKS: dict[str, TaskFunction] = {task.__name__: task for task in (address, copy, count, flip_flop, recall, table)}


def load_task(name: str) -> TaskFunction:
    """Return a built-in task, or import a user's task by its dotted name."""
    if "." in name:
        return Plugin(_target_=name).load().func
    if name not in TASKS:
        raise HropeError(f"{unknown_choice('task', name, TASKS)} Name a task of your own as module.function.")
    return TASKS[name]
