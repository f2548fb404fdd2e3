"""Classes token by token: the next word, a masked word, or a word's tag."""

from flwr_nmi.tasks.classification import read_classes
from flwr_nmi.tasks.task import Task

LANGUAGE = Task("language", "token", read_classes)
