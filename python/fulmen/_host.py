"""Stands in for Lightning's Trainer while a LightningModule is exported."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

from fulmen._classes import base_class, overrides
from fulmen._error import ExportError, Refusals, summary

#: What a Trainer knows before a fit, and keeps as it is.
_SETTINGS = (
    "accumulate_grad_batches callbacks check_val_every_n_epoch default_root_dir fast_dev_run "
    "gradient_clip_algorithm gradient_clip_val limit_train_batches limit_val_batches log_dir "
    "log_every_n_steps max_epochs max_steps min_epochs min_steps num_devices num_nodes precision "
    "val_check_interval"
).split()
_STAGE_FLAGS = {
    "train": "training",
    "validation": "validating",
    "test": "testing",
    "predict": "predicting",
}
_BATCH_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")


def positions(at: int) -> dict[str, Any]:
    return {"current_epoch": at, "global_step": at, "logger": mock.MagicMock()}


class _Trainer:
    """Without a `__dict__`, so that a Snapshot of the module does not look into it."""

    __slots__ = ("_host",)

    def __init__(self, host: "Host") -> None:
        self._host = host

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_host":
            raise AttributeError(name)
        return self._host.answer(name)


class Host:
    def __init__(self, module: Any, trainer: Any, datamodule: Any, refusals: Refusals) -> None:
        """It changes the module and the data module, so take Snapshots of them first."""
        self.module, self.trainer, self.datamodule = module, trainer, datamodule
        self.refusals = refusals
        self.stage = "train"
        self.positions = positions(0)
        #: The answers that depend on the data.
        self.answers: dict[str, Callable[[], Any]] = {}
        #: The calls of `self.log`, each with its arguments by name.
        self.logged: list[dict[str, Any]] = []
        self._log_signature = inspect.signature(module.log)
        self._attach()
        if datamodule is not None:
            datamodule.trainer = _Trainer(self)

    def _attach(self) -> None:
        stand_ins = {
            "_trainer": _Trainer(self),
            "log": lambda *args, **kwargs: self._log(*args, **kwargs),
            "log_dict": lambda *args, **kwargs: self._log_dict(*args, **kwargs),
            "print": lambda *_, **__: None,
        }
        for each in self.module.modules():
            if base_class(each, "LightningModule"):
                vars(each).update(stand_ins)

    def _log(self, *args: Any, **kwargs: Any) -> None:
        self.logged.append(self._log_signature.bind(*args, **kwargs).arguments)

    def _log_dict(self, dictionary: Any, *args: Any, **kwargs: Any) -> None:
        for name, value in dictionary.items():
            self._log(name, value, *args, **kwargs)

    def answer(self, name: str) -> Any:
        known = {
            **self.positions,
            **{flag: stage == self.stage for stage, flag in _STAGE_FLAGS.items()},
            "evaluating": self.stage in ("validation", "test"),
            "sanity_checking": False,
            "is_global_zero": True,
            "global_rank": 0,
            "local_rank": 0,
            "datamodule": self.datamodule,
            "lightning_module": self.module,
            "model": self.module,
        }
        if name in known:
            return known[name]
        if name in self.answers:
            return self.answers[name]()
        if name in _SETTINGS and self.trainer is not None:
            return getattr(self.trainer, name)
        if self.trainer is None and name in (*_SETTINGS, "estimated_stepping_batches"):
            advice = "Call fulmen.export_job, which takes the Trainer."
        else:
            advice = "Take that line out. fulmen logs the learning rate by itself, as 'lr'."
            name = "optimizers" if name == "strategy" else name
        raise ExportError(
            f"the module uses the Trainer's {name}, which fulmen cannot give. {advice}"
        )

    @contextmanager
    def noting_positions(self) -> Iterator[set[str]]:
        """The set gets the names of those that are read, here or on the user's Trainer."""
        names: set[str] = set()
        with ExitStack() as patches:
            for name in ("current_epoch", "global_step"):

                def read(_: Any, name: str = name) -> int:
                    names.add(name)
                    return 0

                for cls in (_Trainer, type(self.trainer)):
                    patches.enter_context(mock.patch.object(cls, name, property(read), create=True))
            yield names

    def overrides(self, name: str) -> bool:
        """False too for a method that the user leaves behind."""
        base = base_class(self.module, "LightningModule")
        return overrides(self.module, base, name) and not self.refusals.leaves_out(name)

    def owner_of(self, name: str) -> Any:
        """Lightning prefers the data module's data hooks to the module's."""
        base = base_class(self.datamodule, "LightningDataModule")
        if base and overrides(self.datamodule, base, name):
            return None if self.refusals.leaves_out(name) else self.datamodule
        return self.module if self.overrides(name) else None

    def set_up(self) -> None:
        """Calls the hooks that come before a fit, in Lightning's order."""
        for name, args in (("prepare_data", ()), ("setup", ("fit",)), ("configure_model", ())):
            if hasattr(self.datamodule, name):
                getattr(self.datamodule, name)(*args)
            try:
                if self.overrides(name):
                    getattr(self.module, name)(*args)
            except ExportError as error:
                self.refusals.add(name, f"In {name}, {summary(error)}.")
        self._attach()

    def transformed(self, batch: Any) -> Any:
        for name in _BATCH_HOOKS:
            if owner := self.owner_of(name):
                device = [self.module.device] if name == "transfer_batch_to_device" else []
                batch = getattr(owner, name)(batch, *device, 0)
        return batch
