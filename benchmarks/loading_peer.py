"""Python's side of loading.py. Prints one line of JSON, whose time leaves out the imports.

loading_peer.py table FILE ENGINE | pictures FOLDER WORKERS | write_table FILE ROWS NUMBERS TEXTS
| write_pictures FOLDER
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
import torch


def write_table(path: str, rows: str, numbers: str, texts: str) -> dict[str, float]:
    import pandas as pd

    chance, part = np.random.default_rng(0), min(int(rows), 1_000_000)
    columns = {f"n{i}": chance.normal(i, 1 + i, part).round(4) for i in range(int(numbers))}
    columns["n0"][::50] = np.nan
    for i in range(int(texts)):
        columns[f"t{i}"] = chance.choice([f"kind {j}" for j in range(4 + 4 * i)], part)
    table = pd.DataFrame(columns | {"label": chance.choice(["yes", "no"], part, p=[0.2, 0.8])})
    header, body = table.to_csv(index=False).split("\n", 1)
    with open(path, "w") as file:
        file.writelines([header + "\n", *[body] * (int(rows) // part)])
    return {}


def table(path: str, engine: str) -> dict[str, float]:
    import pandas as pd
    from sklearn.compose import make_column_selector, make_column_transformer
    from sklearn.impute import SimpleImputer
    from sklearn.model_selection import train_test_split
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder, StandardScaler

    start = time.perf_counter()
    rows = pd.read_csv(path, engine=engine)
    labels = pd.factorize(rows.pop("label"), sort=True)[0]
    train, val, y, val_y = train_test_split(rows, labels, test_size=0.1, stratify=labels)
    numbers = make_pipeline(SimpleImputer(), StandardScaler())
    texts = OneHotEncoder(handle_unknown="ignore", sparse_output=False, dtype=np.float32)
    encoder = make_column_transformer(
        (numbers, make_column_selector(dtype_include="number")), remainder=texts
    )
    x = torch.from_numpy(encoder.fit_transform(train)).float()
    val_x = torch.from_numpy(encoder.transform(val)).float()
    samples = torch.utils.data.TensorDataset(x, torch.from_numpy(y))
    next(iter(torch.utils.data.DataLoader(samples, batch_size=64, shuffle=True)))
    tensors = x.nbytes + val_x.nbytes + y.nbytes + val_y.nbytes
    return {"seconds": time.perf_counter() - start, "tensors": tensors / 1024}


def write_pictures(folder: str) -> dict[str, float]:
    """Parts of scikit-learn's two photographs, at ImageNet's commonest size."""
    from PIL import Image
    from sklearn.datasets import load_sample_images

    chance = np.random.default_rng(0)
    for label, photograph in enumerate(load_sample_images().images):
        (Path(folder) / str(label)).mkdir(parents=True)
        for number in range(1024):
            top, left = chance.integers([52, 140])
            part = Image.fromarray(photograph[top : top + 375, left : left + 500])
            part.save(f"{folder}/{label}/{number}.jpg", quality=90)
    return {}


def pictures(folder: str, workers: str) -> dict[str, float]:
    from torchvision import datasets
    from torchvision import transforms as t

    normalize = t.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    steps = t.Compose([t.RandomResizedCrop(224), t.RandomHorizontalFlip(), t.ToTensor(), normalize])
    start = time.perf_counter()
    samples = datasets.ImageFolder(folder, steps)
    loader = torch.utils.data.DataLoader(samples, 32, shuffle=True, num_workers=int(workers))
    mean = sum(x[:, :, ::32, ::32].mean().item() for x, _ in loader) / len(loader)
    return {"seconds": time.perf_counter() - start, "mean": mean}


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
