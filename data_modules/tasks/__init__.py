"""Small synthetic tasks on which position decides. A task is one function, from a generator and a size to an example.

The built-in ones use ASCII codes as their token ids, so that an example can be read.
"""

from data_modules.tasks.address import address
from data_modules.tasks.copy import copy
from data_modules.tasks.count import count
from data_modules.tasks.example import TaskFunction
from data_modules.tasks.flip_flop import flip_flop
from data_modules.tasks.table import table
from hrope.core.errors import HropeError, unknown_choice
from hrope.core.plugins import Plugin

TASKS: dict[str, TaskFunction] = {task.__name__: task for task in (address, copy, count, flip_flop, table)}


def load_task(name: str) -> TaskFunction:
    """Return a built-in task, or import a user's by its dotted name."""
    if "." in name:
        return Plugin(_target_=name).load().func
    if name not in TASKS:
        raise HropeError(f"{unknown_choice('task', name, TASKS)} Name a task of your own as module.function.")
    return TASKS[name]
