"""Turns a model's steps into graphs that are proved, and those into an archive."""

import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from fulmen._archive import MAIN_PROGRAM, write_archive
from fulmen._causes import Findings, find_causes
from fulmen._classes import base_class
from fulmen._error import ExportError, Refusals, summary, users_line, warn
from fulmen._generation import generation_steps, settings_of
from fulmen._packing import packed_step
from fulmen._pretrained import facts_of, files_of
from fulmen._proof import Optimize, Proof, plain_descent, prove
from fulmen._snapshot import Snapshot
from fulmen._spy import Read
from fulmen._steps import Step, copied, loss_in, running
from fulmen._trace import trace


class Graphs:
    def __init__(self, model: torch.nn.Module, original: Snapshot, refusals: Refusals) -> None:
        if any(map(torch.nn.parameter.is_lazy, model.parameters())):
            raise ExportError("the model has lazy layers without weights. Run it on a batch first.")
        model.zero_grad()
        self.model, self.refusals = model, refusals
        self.start = Snapshot(model, original)
        self.steps: list[Step] = []
        #: Graphs for packed rows and for generation, by their programs' names.
        self.variants: dict[str, Step] = {}
        self.packed: dict[Step, str] = {}
        self.findings = Findings()

    def _is_worth_tracing(self, step: Step) -> bool:
        with self.start, running(self.model, step), torch.no_grad():
            results = step.run(copied(step.arguments))
        if not step.trains:
            if not results:
                warn(f"{step.description} logs nothing, so fulmen will not run it.")
            return bool(results)
        if not results:
            raise ExportError("the model returns no tensor. Have it return its loss.")
        if loss_in(results) is None:
            warn("the model returns no loss, so only C++ can train it. Add labels, or pass loss=.")
        return True

    def _refuse(self, step: Step, problem: str) -> None:
        can_go = not step.trains and step.description.endswith("_step")
        self.refusals.add(step.description if can_go else None, problem)

    def _trace(self, step: Step) -> None:
        with self.start, running(self.model, step), torch.enable_grad():
            step.program = trace(self.model, step)

    def _add_if_possible(self, step: Step) -> None:
        refusals = Refusals(self.refusals.without)
        try:
            findings = find_causes(self.model, [step], self.start, refusals)
            refusals.check()
            if self._is_worth_tracing(step):
                self._trace(step)
                prove(self.model, [step], self.start, findings, (plain_descent(self.model),) * 2)
                self.steps.append(step)
        except (Exception, Read):
            warn(
                f"{step.description} cannot be exported, so fulmen predict will refuse this model."
            )

    def trace(self, steps: list[Step]) -> None:
        """Adds what stands in the way to the refusals."""
        for step in (step for step in steps if not step.is_optional):
            try:
                self.steps += [step] if self._is_worth_tracing(step) else []
            except (ExportError, Read) as error:
                cause = (
                    f"it uses {error}, which no graph can hold."
                    if isinstance(error, Read)
                    else error
                )
                line = users_line(traceback.extract_tb(error.__traceback__))
                self._refuse(step, f"In {step.description}{line}: {cause}")
            except Exception:
                # A hook that has not run may be the cause.
                self.refusals.check()
                raise
        self.findings = find_causes(self.model, self.steps, self.start, self.refusals)
        for step in self.steps:
            try:
                self._trace(step)
            except ExportError as error:
                self._refuse(step, str(error))

    def prove(self, steps: list[Step], optimizers: tuple[Optimize, Optimize] | None) -> None:
        self.refusals.check()
        optimizers = optimizers or (plain_descent(self.model),) * 2
        prove(self.model, self.steps, self.start, self.findings, optimizers)
        for step in (step for step in steps if step.is_optional):
            self._add_if_possible(step)

    def add_for_language_model(self, packs: bool) -> None:
        """What a model of transformers can do besides. One that cannot is trained all the same."""
        model: Any = self.model
        is_text = getattr(model, "main_input_name", "") == "input_ids"
        if not (base_class(model, "PreTrainedModel") and is_text and model.can_generate()):
            return
        proof = Proof(model, self.start, self.findings)
        known = None
        for step in self.steps if packs else ():
            with suppress(Exception, Read):
                if known := packed_step(model, step, proof, self._trace, known):
                    self.packed[step] = name = f"packed_{known.stages[0]}"
                    self.variants[name] = known
            if step not in self.packed:
                break
        try:
            with self.start:
                self.variants |= generation_steps(model, self._trace)
        except (Exception, Read) as error:
            warn(
                f"fulmen will train this model, but cannot trace its cache ({summary(error)}). For "
                "answers, write a folder with 'fulmen export', and generate in Python."
            )

    def write(
        self, path: Path, manifest: dict[str, Any], others: dict[str, ExportedProgram]
    ) -> None:
        programs, steps = {}, {}
        for step in self.steps:
            # `torch.export.load` gives the main one, which should be the one for inference.
            name = MAIN_PROGRAM if step is self.steps[-1] else step.stages[0]
            assert step.program is not None
            programs[name] = step.program
            entry = {"program": name, "logs": step.logs, "dims_above_one": step.dims_above_one}
            if step in self.packed:
                entry["packed"] = self.packed[step]
            steps.update(dict.fromkeys(step.stages, entry))
        manifest = {"format": 2, "steps": steps, "groups": [], **facts_of(self.model), **manifest}
        if "next" in self.variants:
            manifest["generation"] = settings_of(self.model)
        variants = {name: step.program for name, step in self.variants.items() if step.program}
        write_archive(path, programs | variants | others, manifest, files_of(self.model))
