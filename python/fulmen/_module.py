"""Exports a LightningModule: its steps, hooks, metrics and optimizer."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from fulmen._config import config_text, keeps_existing, read_back
from fulmen._graphs import Graphs
from fulmen._host import Host
from fulmen._lightning import carry_hooks
from fulmen._logs import Logs
from fulmen._metrics import stand_ins_for, traceable
from fulmen._monitors import refuse_monitors
from fulmen._optimizer import Optimization
from fulmen._patches import redirected
from fulmen._snapshot import Snapshot
from fulmen._steps import Step


def export_module(
    host: Host,
    original: Snapshot,
    optimization: Optimization,
    steps_for: Callable[[Logs], list[Step]],
    sections: dict[str, Any],
    archive: Path,
    config: Path,
) -> None:
    """Writes `archive`, and beside it the text for `config`, which has `sections` and the model."""
    objects = Snapshot(host.module, original).objects()
    logs = Logs(stand_ins_for(objects), host.refusals)
    with Snapshot(host.module, original):
        carry_hooks(host, logs)
    arguments = {"path": archive.name, "divide_by_full_window": True}
    model = {"model": {"class_path": "Exported", "init_args": arguments}}
    text = config_text({**sections, **model, **optimization.sections})
    with redirected(traceable, list(objects.values())):
        graphs = Graphs(host.module, original, host.refusals)
        steps = steps_for(logs)
        graphs.trace(steps)
        logs.refuse_mixed_totals()
        refuse_monitors(read_back(text), graphs.steps, host.refusals)
        host.refusals.check()
        if not keeps_existing(config, text):
            archive.with_name(config.name).write_text(text, encoding="utf-8")
        written = optimization.written(read_back(text), archive.parent)
        graphs.prove(steps, (optimization.original, written) if optimization.sections else None)
    programs = {
        name: each for metric in logs.metrics.values() for name, each in metric.programs().items()
    }
    graphs.write(archive, {"logs_itself": True, "groups": optimization.groups}, programs)
