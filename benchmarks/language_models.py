"""The cases of run.py that tune SmolLM2-135M and generate with it, beside transformers."""

import json
import os
import statistics
from functools import partial
from pathlib import Path
from typing import Any

from harness import FEW_ROUNDS, Json, launch, report, require_same, run_config, take_turns
from real_size import KEEP_FREED_MEMORY, PRODUCT_OPERATIONS, Bench, Sides

WARM_UP, TIMED = 2, 6
LAYERS, WIDTH, INNER, SHARED, VOCABULARY = 30, 576, 1536, 192, 49152
SHAPES = 2 * [(WIDTH, WIDTH), (WIDTH, SHARED)] + 3 * [(WIDTH, INNER)]
# Other jobs: the adapters' rank, and how much longer the rows are.
RANK = int(os.environ.get("FULMEN_BENCH_RANK", "16"))
STRETCH = float(os.environ.get("FULMEN_BENCH_STRETCH", "1"))


def operations(real: float, labelled: float) -> float:
    """4 for each frozen weight and real token, 6 for an adapter's, and the output layer's."""
    layer = sum(4 * rows * columns + 6 * RANK * (rows + columns) for rows, columns in SHAPES)
    return real * LAYERS * layer + labelled * 4 * VOCABULARY * WIDTH


class LanguageBench(Bench):
    def peer(self, *request: Any, heap: tuple[str, ...] = ()) -> Json:
        here = Path(__file__).parent
        script = [self.loop[0], str(here / "language_models_peer.py")]
        path = ("env", f"PYTHONPATH={here.parent / 'python'}")
        return launch([*heap, *path, *script], json.dumps(request))

    def export(self) -> None:
        if not (self.folder / "model.pt2").exists():
            self.peer("export", str(self.folder))

    def run(self, command: str, config: Json, **model: Any) -> Json:
        options = {"path": str(self.folder / "model.pt2"), **model}
        config = {
            "seed_everything": 1,
            "model": {"class_path": "Exported", "init_args": options},
            **config,
        }
        (self.folder / "run.yaml").write_text(json.dumps(config))
        return launch([self.program, command, "--config", str(self.folder / "run.yaml")])

    def tune(self, precision: str) -> Json:
        config = run_config(self.folder, precision, 8, WARM_UP, TIMED)
        adapters = {"target_modules": "all-linear", "r": RANK, "lora_alpha": 2 * RANK}
        config["trainer"]["callbacks"].append({"class_path": "Lora", "init_args": adapters})
        config["optimizer"] = {"class_path": "AdamW", "init_args": {"lr": 2e-4, "weight_decay": 0}}
        return self.run("fit", config)

    def lora(self) -> None:
        self.export()
        counts = self.peer("write_rows", str(self.folder), WARM_UP + TIMED, STRETCH)
        tokens = {
            name: statistics.mean(counts[name][WARM_UP:]) for name in ("real", "labelled", "padded")
        }
        print(
            f"LoRA of rank {RANK}, tokens in a step:", *(f"{n:.0f} {k}" for k, n in tokens.items())
        )
        train = partial(self.peer, "train", str(self.folder), RANK, WARM_UP)
        peers: Sides = {
            "peft": partial(train, False),
            "peft, kept heap": partial(train, False, heap=KEEP_FREED_MEMORY),
            "peft, compiled": partial(train, True, heap=KEEP_FREED_MEMORY),
        }
        sides = dict(peers)
        for precision in ("bf16-mixed", "32-true"):
            sides[precision] = partial(self.tune, precision)
            sides[f"limit {precision}"] = partial(self.limit, precision)
        results = take_turns(FEW_ROUNDS, sides)
        for peer in peers:
            require_same("loss", results["bf16-mixed"][0], results[peer][0], 2e-2)
            report("LoRA step, bf16-mixed", results, "bf16-mixed", peer)
            report("LoRA memory, bf16-mixed", results, "bf16-mixed", peer, "memory")
        for precision in ("bf16-mixed", "32-true"):
            step, product = (
                statistics.median(result["seconds"] for result in results[side])
                for side in (precision, f"limit {precision}")
            )
            rate = PRODUCT_OPERATIONS / product
            share = operations(tokens["real"], tokens["labelled"]) / step / rate
            print(f"LoRA step, {precision}: {share:.0%} of {rate / 1e9:.0f} GFLOP/s", flush=True)

    def chats(self, name: str, prompts: list[str]) -> Json:
        """The section of a config for these, each with an answer."""
        with (self.folder / name).open("w") as file:
            for prompt in prompts:
                turns = [
                    {"role": "user", "content": prompt},
                    {"role": "assistant", "content": prompt[::-1]},
                ]
                print(json.dumps({"messages": turns}), file=file)
        options = {"path": str(self.folder / name), "tokenizer": str(self.folder / "tokenizer")}
        return {"class_path": "ChatData", "init_args": options}

    def generate(self) -> None:
        self.export()
        theirs = partial(self.peer, "generate", 128, heap=KEEP_FREED_MEMORY)
        config = run_config(self.folder, "32-true", 1, 1, 1)
        del config["trainer"]["max_steps"], config["trainer"]["gradient_clip_val"]
        config["data"] = self.chats("prompts.jsonl", ["Hi", theirs()["prompt"]])
        ours = partial(self.run, "predict", config, max_new_tokens=128)
        results = take_turns(FEW_ROUNDS, {"fulmen": ours, "generate": theirs})
        assert results["fulmen"][0]["tokens"] == results["generate"][0]["tokens"], "another text"
        report("128 tokens, greedy", results, "fulmen", "generate")

    def first_batch(self) -> None:
        self.export()
        sides: Sides = {}
        for count in (5_000, 50_000):
            config = run_config(self.folder, "32-true", 1, 1, 1)
            config["trainer"]["limit_val_batches"] = 0
            config["data"] = self.chats(
                f"{count}.jsonl", [f"Is {n} prime, and why? " * 8 for n in range(count)]
            )
            tiny = {
                "vocab_size": VOCABULARY,
                "n_embd": 8,
                "n_layer": 1,
                "n_head": 1,
                "block_size": 512,
            }
            config["model"] = {"class_path": "Gpt", "init_args": tiny}
            sides[f"{count:,} chats"] = partial(self.run, "fit", config)
        results = take_turns(FEW_ROUNDS, sides)
        report("start on 5,000 chats", results, "5,000 chats", "50,000 chats", "launch")


CASES = ["lora", "generate", "first_batch"]
