# FORWARD
from data_modules.datamodule import TaskBatch as TaskBatch
from data_modules.datamodule import TaskDataModule as TaskDataModule
