"""What the export says to its user."""

import io
import json
import logging
import sysconfig
import traceback
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stderr
from pathlib import Path

_PREFIX = "fulmen.export: "
_LIBRARIES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    str(Path(__file__).parent),
)


class ExportError(RuntimeError):
    """The model or the job cannot be exported, or would not train in fulmen as in Python."""


class Refusals:
    """Collects what cannot come across, so that the user hears of all of it at once."""

    def __init__(self, without: Iterable[str] | str = ()) -> None:
        given = [without] if isinstance(without, str | type) else without
        self.without = [getattr(each, "__name__", each) for each in given]
        self.problems: dict[str, str | None] = {}
        self.accepted: set[str] = set()

    def leaves_out(self, name: str) -> bool:
        if name in self.without:
            self.accepted.add(name)
        return name in self.without

    def add(self, name: str | None, problem: str) -> None:
        """`name` is what `without` calls it, or None if the export cannot go on without it."""
        if name is None or not self.leaves_out(name):
            self.problems[problem] = name

    def check(self) -> None:
        if not self.problems:
            return
        lines = ["fulmen would not train this as Python does:"]
        fixed = [f"- {problem}" for problem, name in self.problems.items() if name is None]
        others = [f"- {problem}" for problem, name in self.problems.items() if name]
        lines += fixed + ["That needs a change of the code. These do not:"] * bool(fixed and others)
        if others:
            names = self.without + [name for name in self.problems.values() if name]
            listed = json.dumps(list(dict.fromkeys(names)))
            lines += [*others, f"To accept the loss of these, pass without={listed}."]
        raise ExportError("\n".join(lines)) from None

    def warn_of_unused(self) -> None:
        if unused := [name for name in self.without if name not in self.accepted]:
            warn(f"without= lists {unused}, but nothing of that name is left behind.")


def warn(message: str) -> None:
    """Only for what changes no result."""
    warnings.warn(_PREFIX + message, stacklevel=2)


def is_users(file: str) -> bool:
    return not file.startswith(_LIBRARIES) and not file.startswith(("<frozen", "<eval_with_key"))


def users_line(frames: traceback.StackSummary) -> str:
    """The innermost line of the user's own code, as the end of a sentence."""
    own = [frame for frame in frames if is_users(frame.filename)]
    return f", in {own[-1].name} at {Path(own[-1].filename).name}:{own[-1].lineno}" if own else ""


def summary(error: BaseException) -> str:
    cause = str(error).strip().partition("\n")[0][:200].rstrip(". ") or type(error).__name__
    return cause + users_line(traceback.extract_tb(error.__traceback__))


@contextmanager
def only_our_messages() -> Iterator[None]:
    """torch.export prints graphs, logs and warns of its own workings."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(record=True) as caught, redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            warnings.filterwarnings("always", _PREFIX)
            yield
    finally:
        logging.disable(level)
    for message in dict.fromkeys(str(each.message) for each in caught):
        if message.startswith(_PREFIX):
            warnings.warn(message, stacklevel=4)
