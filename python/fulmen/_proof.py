"""Trains and evaluates with the Python code, then with the graphs, and compares the two runs."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from fulmen._batch import Tensors, resized
from fulmen._causes import Findings
from fulmen._error import ExportError
from fulmen._snapshot import Snapshot
from fulmen._steps import Step, copied, loss_in, running

#: Makes an optimizer, and an iterator that advances its schedule.
Optimize = Callable[[], tuple[torch.optim.Optimizer, Iterator[Any]]]
_Run = Callable[[Tensors], Mapping[str, Any]]
_VALUES_KEPT = 4096


@dataclass
class _Sketch:
    """Enough of a tensor to compare it, so that the proof of a large model fits in memory."""

    shape: torch.Size
    values: torch.Tensor
    tolerance: float

    @staticmethod
    def of(value: Any) -> "_Sketch":
        tensor = torch.as_tensor(value).detach().to_dense()
        tolerance = 5e-2 if tensor.element_size() == 2 else 1e-4
        flat = (tensor.abs() if tensor.is_complex() else tensor).flatten()
        some = flat[:: flat.numel() // _VALUES_KEPT + 1].double()
        norm = flat.float().nan_to_num(0, 0, 0).norm().double()
        return _Sketch(tensor.shape, torch.cat([some, norm[None]]).nan_to_num(-1, 1, -1), tolerance)


_Record = dict[str, _Sketch]


def _sketches(values: Mapping[str, Any], prefix: str = "") -> _Record:
    return {prefix + name: _Sketch.of(each) for name, each in values.items() if each is not None}


def first_difference(original: _Record, traced: _Record) -> str | None:
    # Beside the largest gradient, a far smaller one is mere rounding.
    gradients = (each for name, each in original.items() if name.startswith("gradient"))
    largest = max((each.values[-1].item() for each in gradients), default=0)
    for name in {**original, **traced}:
        if name not in original or name not in traced:
            if (original.get(name) or traced[name]).values.any():
                return name
            continue
        ours, theirs = original[name], traced[name]
        size = ours.values.norm() + (1e-2 * largest if name.startswith("gradient") else 1e-3)
        if (
            ours.shape != theirs.shape
            or (ours.values - theirs.values).norm() > ours.tolerance * size
        ):
            return name
    return None


def graph_of(step: Step) -> _Run:
    """It shares the model's weights. The module is made anew, since it may replace a buffer."""
    assert step.program is not None
    module = step.program.module()
    return lambda tensors: module(**tensors)


class Proof:
    def __init__(self, model: torch.nn.Module, start: Snapshot, findings: Findings) -> None:
        self.model, self.start, self.findings = model, start, findings

    def record(self, step: Step, run: _Run, tensors: Tensors, seed: int = 0) -> _Record:
        """Leaves the gradients in the parameters."""
        if self.findings.freezes_state:
            self.start.restore(with_weights=False)
        self.model.zero_grad()
        with running(self.model, step, seed):
            results = run(copied(tensors))
            names = {log["output"]: log["name"] for log in step.logs}
            record = _sketches({f"'{names.get(key, key)}'": each for key, each in results.items()})
            if not step.trains or self.findings.changes_gradients:
                return record
            loss = loss_in(results)
            # Random weights for a model without a loss, since a plain sum can have no gradient.
            outputs = (each for each in results.values() if getattr(each, "requires_grad", False))
            if loss is None:
                loss = sum((each * torch.rand_like(each)).sum() for each in outputs)
            if getattr(loss, "requires_grad", False):
                loss.backward()
        gradients = {f"'{name}'": each.grad for name, each in self.model.named_parameters()}
        return record | _sketches(gradients, "gradient for ")

    def attempt(self, step: Step, run: _Run, tensors: Tensors) -> _Record | Exception:
        try:
            with self.start:
                return self.record(step, run, tensors)
        except Exception as error:
            return error

    def batches_for(self, step: Step, graph: _Run) -> list[Tensors]:
        """Those of a job's data, or else the example and other sizes of it that both sides take."""
        if step.batches:
            return step.batches
        rows = next((len(each) for each in step.arguments.values() if each.dim()), 0)
        longer = resized(step.arguments, [rows - 1, *range(rows)])
        for run in (step.run, graph):
            if isinstance(self.attempt(step, run, longer), Exception):
                longer = resized(step.arguments, [*range(1, rows), 1])
                break
        return [step.arguments, longer, step.arguments]

    def find_dims_above_one(self, step: Step, graph: _Run) -> None:
        """torch.export takes each free size for 2 or more, and hides a branch on that."""
        for dim in range(min(3, max(each.dim() for each in step.arguments.values()))):
            tensors = resized(step.arguments, [0], dim)
            original = self.attempt(step, step.run, tensors)
            if isinstance(original, Exception):
                continue
            traced = self.attempt(step, graph, tensors)
            if not isinstance(traced, Exception) and first_difference(original, traced):
                step.dims_above_one.append(dim)

    def train_and_evaluate(
        self, runs: dict[Step, _Run], batches: dict[Step, list[Tensors]], optimize: Optimize
    ) -> list[tuple[str, _Record]]:
        records = []
        with self.start:
            optimizer, schedule = optimize()
            for step, run in runs.items():
                for seed, tensors in enumerate(batches[step]):
                    shapes = ", ".join(f"{name} {list(t.shape)}" for name, t in tensors.items())
                    where = f"{step.description}, in its run {seed + 1} on {shapes}"
                    try:
                        record = self.record(step, run, tensors, seed)
                    except Exception as error:
                        if run == step.run:
                            raise
                        cause = str(error).partition("\n")[0][:200]
                        raise ExportError(
                            f"the graph cannot run {where}: {cause}. Code that turns a "
                            "size into a Python number, or loops or branches on one, fixes that "
                            "size. Write it with tensor operations, or give all batches one shape."
                        ) from None
                    if step.trains:
                        rates = [group["lr"] for group in optimizer.param_groups]
                        record["learning rate"] = _Sketch.of(rates)
                        optimizer.step()
                        with suppress(StopIteration):
                            next(schedule)
                    records.append((where, record))
            weights = {f"'{name}'": each for name, each in self.model.named_parameters()}
            records.append(("the trained model", _sketches(weights)))
        return records

    def likely_cause(self, name: str) -> str:
        if name.startswith("gradient") and self.findings.functions:
            return (
                f"A graph drops the backward of {', '.join(sorted(self.findings.functions))}. "
                "Replace it with plain operations."
            )
        if self.findings.set_once:
            return (
                f"The first step sets {', '.join(self.findings.set_once)}, which a graph would set "
                "in each. Keep such state in a buffer, and update that in place."
            )
        return (
            "A graph holds Python's own values as constants, such as a global variable or the "
            "time; and it takes one side of a branch on a size of 1, which drop_last avoids."
        )


def plain_descent(model: torch.nn.Module) -> Optimize:
    """For a model that has no optimizer."""
    groups = [{"params": [each for each in model.parameters() if each.requires_grad]}]
    return lambda: (torch.optim.SGD([dict(group) for group in groups], 1e-4), iter(()))


def prove(
    model: torch.nn.Module,
    steps: list[Step],
    start: Snapshot,
    findings: Findings,
    optimizers: tuple[Optimize, Optimize],
) -> None:
    """`optimizers` make the user's, and the one that the written config describes."""
    proof = Proof(model, start, findings)
    batches = {}
    for step in steps:
        graph = graph_of(step)
        batches[step] = proof.batches_for(step, graph)
        proof.find_dims_above_one(step, graph)
    original = proof.train_and_evaluate({step: step.run for step in steps}, batches, optimizers[0])
    graphs = {step: graph_of(step) for step in steps}
    traced = proof.train_and_evaluate(graphs, batches, optimizers[1])
    for (where, ours), (_, theirs) in zip(original, traced, strict=True):
        if name := first_difference(ours, theirs):
            raise ExportError(
                f"the graph gives another {name} than Python for {where}. "
                + proof.likely_cause(name)
            )
