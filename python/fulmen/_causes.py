"""Finds what a trace would freeze or drop, by watching what the steps read and write.

One batch may not show the effect of a branch on the epoch, or of a rare draw. It shows the read.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch

from fulmen._classes import base_class, is_users_class
from fulmen._error import Refusals
from fulmen._outer_state import watching_outer_state
from fulmen._snapshot import Attribute, Snapshot, python_random_states
from fulmen._spy import Read, Spy
from fulmen._steps import Step, copied, running

_POSITIONS = ("batch_idx", "current_epoch", "global_step", "dataloader_idx")
_PLAIN_OPERATIONS = "Get the same effect from plain operations, as in x + (f(x) - x).detach()."


@dataclass
class Findings:
    #: The user has accepted that attributes, or that gradients, are not as in Python.
    freezes_state: bool = False
    changes_gradients: bool = False
    #: Attributes that only the first step sets, as it may a cache. The proof decides on those.
    set_once: list[str] = field(default_factory=list)
    #: The libraries' custom functions, which mostly only compute a derivative faster.
    functions: set[str] = field(default_factory=set)


def _custom_functions(results: dict[str, Any]) -> set[type]:
    seen, todo = set(), [getattr(each, "grad_fn", None) for each in results.values()]
    while todo:
        if (node := todo.pop()) is not None and node not in seen:
            seen.add(node)
            todo += [parent for parent, _ in node.next_functions]
    return {node._forward_cls for node in seen if hasattr(node, "_forward_cls")}


@contextmanager
def _counting_hooks() -> Iterator[mock.Mock]:
    register = torch.Tensor.register_hook
    with mock.patch.object(torch.Tensor, "register_hook", autospec=True) as counter:
        counter.side_effect = register
        yield counter


class _Search:
    def __init__(self, model: torch.nn.Module, refusals: Refusals) -> None:
        self.model, self.refusals, self.findings = model, refusals, Findings()

    def refuse_gradient_code(self, name: str, what: str) -> None:
        self.findings.changes_gradients = True
        self.refusals.add(name, f"A graph drops {what}. {_PLAIN_OPERATIONS}")

    def look_for_hooks(self) -> None:
        for name, parameter in self.model.named_parameters():
            if parameter._backward_hooks or parameter._post_accumulate_grad_hooks:
                return self.refuse_gradient_code("register_hook", f"the hook on '{name}'")
        for name, module in self.model.named_modules():
            if module._backward_hooks or module._backward_pre_hooks:
                return self.refuse_gradient_code("register_hook", f"the backward hook of '{name}'")

    def watch(self, step: Step, seed: int) -> None:
        with running(self.model, step, seed), _counting_hooks() as hooks:
            states = python_random_states()
            with watching_outer_state() as variables:
                results = step.run(copied(step.arguments))
            for name in (name for name, state in states.items() if state.has_moved()):
                self.refusals.add(
                    "random",
                    f"{step.description} draws from `{name}`, and a graph would keep one draw for "
                    "ever. Draw with torch, and choose with torch.where.",
                )
        for name in sorted(variables):
            self.refusals.add(
                None,
                f"{step.description} keeps state in the variable '{name}', and a graph would keep "
                "its first value. Keep it in a buffer, and update that in place.",
            )
        if hooks.called:
            self.refuse_gradient_code(
                "register_hook", f"the hook that {step.description} registers"
            )
        for function in _custom_functions(results):
            if is_users_class(function):
                what = f"the backward of a custom autograd.Function, here {function.__name__}"
                self.refuse_gradient_code(function.__name__, what)
            else:
                self.findings.functions.add(function.__name__)

    def changes_by(self, steps: list[Step], before: Snapshot, seed: int) -> list[Attribute]:
        for step in steps:
            self.watch(step, seed)
        for at in before.replaced_tensors():
            self.findings.freezes_state = self.findings.changes_gradients = True
            self.refusals.add(
                at.path, f"A graph drops the assignment to self.{at.path}.data. Use copy_ instead."
            )
        # The export keeps the metrics' state, and that of its own stand-ins, by itself.
        return [
            at
            for at in before.changed_attributes()
            if not base_class(at.owner, "Metric") and not base_class(at.owner, "MetricCollection")
        ]

    def reads(self, step: Step, suspects: list[Attribute | str], state: Snapshot) -> bool:
        constants = dict(step.constants)
        try:
            with running(self.model, step):
                for each in suspects:
                    if isinstance(each, str):
                        constants[each] = Spy(each)
                    else:
                        held = vars(each.owner)
                        held[each.name] = Spy(each.path, held.get(each.name))
                step.function(copied(step.arguments), constants)
        except (Read, Exception):
            return True
        finally:
            state.restore()
        return False

    def refuse_read(self, step: Step, read: Attribute | str) -> None:
        if isinstance(read, Attribute):
            self.findings.freezes_state = True
            name, problem = (
                read.path,
                f"self.{read.path}, which a step changes, and a graph would keep its first value. "
                "Keep it in a buffer, update that in place, and choose with torch.where.",
            )
        elif read == "logger":
            name, problem = read, "self.logger, which a graph does not have. Use self.log."
        elif read in _POSITIONS:
            name, problem = (
                read,
                f"{read}, which a graph would hold at {step.constants[read]}. Count the steps in a "
                "buffer, and choose with torch.where.",
            )
        else:
            name, problem = (
                read,
                f"the batch's {read}, which is no tensor, so a graph would keep the example's. "
                "Make it a tensor.",
            )
        self.refusals.add(name, f"{step.description} reads {problem}")


def find_causes(
    model: torch.nn.Module, steps: list[Step], start: Snapshot, refusals: Refusals
) -> Findings:
    """Adds them to `refusals`. The steps' own errors come as they are."""
    search = _Search(model, refusals)
    search.look_for_hooks()
    with start:
        first = search.changes_by(steps, start, seed=0)
        between = Snapshot(model, start)
        state = dict.fromkeys(search.changes_by(steps, between, seed=1))
        between.restore()
        for at in first:
            is_flag = isinstance(vars(at.owner).get(at.name), int | float | str)
            if is_flag and is_users_class(type(at.owner)):
                state[at] = None
            elif at not in state:
                search.findings.set_once.append(f"self.{at.path}")
        for step in steps:
            suspects: list[Attribute | str] = [*state, *step.constants]
            if suspects and search.reads(step, suspects, between):
                for each in suspects:
                    if search.reads(step, [each], between):
                        search.refuse_read(step, each)
    return search.findings
