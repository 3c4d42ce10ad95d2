"""Exports a PyTorch model, or a whole Lightning job, for fulmen, the C++ trainer."""

from fulmen._error import ExportError
from fulmen._export import export
from fulmen._job import export_job
from fulmen._rows import save_rows

__all__ = ["ExportError", "export", "export_job", "save_rows"]
