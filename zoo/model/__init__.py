"""`Model`, with one file for each group of its methods."""

from zoo.model.model import Model

__all__ = ["Model"]
