"""Exports a PyTorch model or a LightningModule for fulmen, the C++ trainer."""

from fulmen._error import ExportError
from fulmen._export import export

__all__ = ["ExportError", "export"]
