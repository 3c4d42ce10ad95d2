import warnings


class ExportError(RuntimeError):
    """The model cannot be exported, or its graph would not train as it does."""


def warn(message: str) -> None:
    warnings.warn(f"fulmen.export: {message}", stacklevel=2)
