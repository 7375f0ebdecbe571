"""A project on disk: its config and its source modules. Importing this package does not import dlt."""

from dlt_ops_provider.project.layers import CONFIG_FILE
from dlt_ops_provider.project.project import Project, Source

__all__ = ["CONFIG_FILE", "Project", "Source"]
