"""Runs the snippets of the README and docs/, and follows their links: manual.py BUILD_DIR

A page's C++ is one program, which CMake has built, and which runs that page's YAML. Each page
starts in a new folder with a few configs. A block after a "Not run" comment is left out.
"""

import itertools
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image
from safetensors.numpy import load_file, save_file

ROOT = Path(__file__).resolve().parent.parent
BUILD = Path(sys.argv[1]).resolve()
CASE = ROOT / "tests/reference/cases/fp32_sgd"
BLOCK = re.compile(r"(<!-- Not run[^\n]*\n)?^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
# The shipped configs are cut short. `./dev test` is what has built all this.
SHELL = f"""set -e
fulmen() {{
  if [[ $1 == fit && $3 == configs/* ]]; then set -- "$@" --trainer.max_steps 2; fi
  '{BUILD}/fulmen' "$@"
}}
./dev() {{ if [[ $1 == run ]]; then fulmen "${{@:2}}"; else [[ $* == test ]]; fi; }}
"""
PROJECT = (
    "cmake_minimum_required(VERSION 3.25)\nproject(p CXX)\nadd_executable(my_trainer main.cpp)\n"
)


def run(folder: Path, *words: object) -> None:
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    models = os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface"))
    done = subprocess.run(
        list(map(str, words)),
        cwd=folder,
        env=os.environ | {"PATH": path, "HOME": str(folder), "HF_HOME": models},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, f"{words[-1]}\n{done.stdout}{done.stderr}"


def furnish(folder: Path) -> None:
    for name in ("configs", "docs"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("distilgpt2"))
    for name in ("data.safetensors", "init.safetensors"):
        shutil.copy(CASE / name, folder)
    shutil.copy(CASE / "data.safetensors", folder / "train.safetensors")
    shutil.copy(ROOT / "cli/starter/beams.csv", folder)
    rows = load_file(CASE / "data.safetensors")
    save_file(rows | {"x": -rows["x"]}, folder / "val.safetensors")
    config = (CASE / "config.yaml").read_text()
    config = config.replace("trainer:\n", "trainer:\n  default_root_dir: runs\n")
    (folder / "run.yaml").write_text(config)
    for split, name, number in itertools.product(("train", "val"), "abcdefghij", range(4)):
        path = folder / f"inputs/clothes/{split}/{name}/{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (28, 28), ord(name) + number).save(path)
    (folder / "longer.yaml").write_text("trainer: {max_epochs: 4}\n")


def run_block(folder: Path, program: Path, language: str, code: str) -> None:
    if language == "sh":
        run(folder, "bash", "-c", SHELL + code)
    elif language == "python":
        run(folder, sys.executable, "-c", code)
    elif language == "yaml":
        (folder / "snippet.yaml").write_text(code)
        # One without a model is a part of a config.
        base = [] if re.search("^model:", code, re.MULTILINE) else ["--config", "run.yaml"]
        run(folder, program, "fit", *base, "--config", "snippet.yaml")
    elif language == "cmake":
        (folder / "CMakeLists.txt").write_text(PROJECT + code)
        (folder / "main.cpp").touch()
        run(folder, "cmake", "-G", "Ninja", "-B", "build", f"-Dfulmen_DIR={BUILD}/package")
    else:
        assert language == "cpp", f"nothing runs a block of '{language}'"
        if "int main(" in code and "App()" not in code:
            run(folder, program)


def check_links(page: Path) -> None:
    prose = re.sub("(?s)~~~.*?~~~|`[^`]*`", "", BLOCK.sub("", page.read_text()))
    for target in re.findall(r"\]\((?!https:)([^)]+)\)", prose):
        name, _, anchor = target.partition("#")
        file = page.parent / name if name else page
        assert file.exists(), (page, target)
        if anchor:
            titles = re.findall(r"^#+ (.*)", file.read_text().lower(), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
            assert anchor in anchors, (page, target)


def main() -> None:
    counts = {True: 0, False: 0}
    for page in [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]:
        check_links(page)
        blocks = BLOCK.findall(page.read_text())
        has_program = any(language == "cpp" for _, language, _ in blocks)
        program = BUILD / (f"tests/manual/{page.stem}" if has_program else "fulmen")
        with tempfile.TemporaryDirectory() as folder:
            furnish(Path(folder))
            for excuse, language, code in blocks:
                counts[bool(excuse)] += 1
                if not excuse:
                    run_block(Path(folder), program, language, code)
    print(f"{counts[False]} of the manual's snippets ran; {counts[True]} say why they do not.")


if __name__ == "__main__":
    main()
