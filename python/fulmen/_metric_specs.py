"""torchmetrics' classes and functions as fulmen's own metrics, which the C++ program computes."""

import json
import re
from collections.abc import Mapping
from typing import Any

import torch

Spec = dict[str, Any]

_FOR_CLASSES = {
    "accuracy": "Accuracy",
    "precision": "Precision",
    "recall": "Recall",
    "f1_score": "F1Score",
    "auroc": "AUROC",
    "average_precision": "AveragePrecision",
}
_RANKING = ("AUROC", "AveragePrecision")
_TASKS = ("binary", "multiclass", "multilabel")
#: Any other value of these gives a metric that fulmen lacks.
_USUAL = {
    "multidim_average": "global",
    "zero_division": 0,
    "thresholds": None,
    "max_fpr": None,
    "adjusted": 0,
    "multioutput": "uniform_average",
}
#: The functions whose code branches on the data, with their classes.
FUNCTIONS = {
    **{
        f"{task}_{function}": task.title() + name
        for task in _TASKS
        for function, name in _FOR_CLASSES.items()
    },
    "r2_score": "R2Score",
    "perplexity": "Perplexity",
}


def _class_spec(task: str, name: str, options: Mapping[str, Any]) -> Spec | None:
    average = options.get("average")
    if task == "Multiclass":
        if average not in ("micro", "macro", "weighted") or (options.get("num_classes") or 0) < 2:
            return None
        top_k = options.get("top_k") or 1
        return {"average": average, "num_classes": options["num_classes"], "top_k": top_k}
    # These are the same as one binary score over all the labels.
    is_pooled = average == "micro" or (name, average, options.get("ignore_index")) == (
        "Accuracy",
        "macro",
        None,
    )
    if task == "Multilabel" and not is_pooled:
        return None
    average = "micro" if name == "Accuracy" else "binary"
    return {"average": average, "threshold": options.get("threshold", 0.5)}


def spec_of(class_name: str, options: Mapping[str, Any]) -> Spec | None:
    """None if fulmen has no such metric."""
    usual = (options.get(key, value) for key, value in _USUAL.items())
    if any(
        torch.is_tensor(own) or own != value
        for own, value in zip(usual, _USUAL.values(), strict=True)
    ):
        return None
    ignored = options.get("ignore_index")
    spec: Spec = {"name": class_name} | ({} if ignored is None else {"ignore_index": ignored})
    if class_name in ("MeanSquaredError", "MeanAbsoluteError") and options.get("num_outputs") == 1:
        return spec if options.get("squared", True) else {"name": "RootMeanSquaredError"}
    if class_name in ("R2Score", "Perplexity"):
        return spec
    parts = re.fullmatch("(Binary|Multiclass|Multilabel)(.*)", class_name)
    if not parts or parts[2] not in _FOR_CLASSES.values():
        return None
    own = _class_spec(parts[1], parts[2], options)
    return own and spec | own | {"name": parts[2]}


def inputs_for(spec: Spec, preds: Any, target: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """torchmetrics decides for each batch whether its scores are logits, so the graph does too."""
    preds, target = preds.detach(), target.detach()
    if "average" not in spec:
        return preds, target
    is_binary = "threshold" in spec
    if is_binary:
        preds, target = preds.flatten(), target.flatten()
    elif preds.dim() == target.dim():
        return preds.long(), target
    if preds.is_floating_point() and (is_binary or spec["name"] in _RANKING):
        preds = preds.float()
        are_logits = ((preds < 0) | (preds > 1)).any()
        preds = torch.where(are_logits, preds.sigmoid() if is_binary else preds.softmax(1), preds)
    return preds, target


def value_in_python(spec: Spec, preds: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    import torchmetrics

    options = {key: value for key, value in spec.items() if key != "name"}
    name = spec["name"]
    if "average" in spec:
        is_binary = "threshold" in spec
        unknown = ("average",) * is_binary + ("threshold", "top_k") * (name in _RANKING)
        options = {key: value for key, value in options.items() if key not in unknown}
        options |= {"task": "binary" if is_binary else "multiclass", "validate_args": False}
    elif name == "RootMeanSquaredError":
        name, options = "MeanSquaredError", {"squared": False}
    elif name == "R2Score" and len(preds) < 2:
        return torch.tensor(torch.nan)
    library = torchmetrics.text if name == "Perplexity" else torchmetrics
    metric = getattr(library, name)(**options).to(preds.device)
    metric.update(preds, target)
    return metric.compute().float()


@torch.library.custom_op("fulmen::metric", mutates_args=())
def _metric(preds: torch.Tensor, target: torch.Tensor, spec: str) -> torch.Tensor:
    return value_in_python(json.loads(spec), preds, target).clone()


_metric.register_fake(lambda preds, target, spec: preds.new_empty((), dtype=torch.float32))


def batch_value(spec: Spec, preds: Any, target: Any) -> torch.Tensor:
    """In a graph, this is one node that fulmen runs with its own metric."""
    return _metric(*inputs_for(spec, preds, target), json.dumps(spec))
