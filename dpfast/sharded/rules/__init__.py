"""The ops that stay on the shards. Importing a module adds its rules to the table."""

from . import axiswise, elementwise, indexing, losses, reductions  # noqa: F401
