"""Checks docs/options.md against the program's schemas: option_reference.py FULMEN [--write]"""

import re
import subprocess
import sys
from pathlib import Path

PAGE = Path(__file__).parent.parent / "docs/options.md"
START = """# Option reference

Generated from the options' schemas, by
`python3 tests/option_reference.py build/release/fulmen --write`.
`fulmen --help NAME` prints any part, also for your own classes.
[Configs](config.md) has the layout.
"""
SECTIONS = {
    "config": "Top level",
    "trainer": "trainer",
    "strategy": "trainer.strategy",
    "amp": "amp",
    "predict": "fulmen predict",
    "compare": "fulmen compare",
    "lr-find": "fulmen lr-find",
    "export": "fulmen export",
}


def output_of(*words: str) -> str:
    return subprocess.check_output([sys.argv[1], *words], text=True)


def table_of(topic: str) -> str:
    help_text = output_of("--help", topic)
    options = re.findall(r"^  (\w+) \((.*)\)\n      (.*)$", help_text, re.MULTILINE)
    assert options or "No options." in help_text, help_text
    rows = [(f"`{name}`", facts.replace(" | ", " / "), meaning) for name, facts, meaning in options]
    lines = "".join("| " + " | ".join(row).replace("*", "\\*") + " |\n" for row in rows)
    return "| Option | Takes | Meaning |\n|---|---|---|\n" + lines if rows else ""


def page() -> str:
    parts = [START]
    parts += [f"## {title}\n\n{table_of(topic)}" for topic, title in SECTIONS.items()]
    first_with = {table_of("amp"): "`amp`"}
    for line in output_of("list").splitlines():
        if line.startswith("Classes for "):
            parts.append(f"## {line.removeprefix('Classes for ').rstrip(':')}\n")
        elif line:
            name, summary = line.split(maxsplit=1)
            table = table_of(name)
            if table and first_with.setdefault(table, f"`{name}`") != f"`{name}`":
                table = f"The options are those of {first_with[table]}.\n"
            parts.append(f"### {name}\n\n{summary}.\n" + ("\n" + table if table else ""))
    return "\n".join(parts)


if __name__ == "__main__":
    if "--write" in sys.argv:
        PAGE.write_text(page())
    elif PAGE.read_text() != page():
        sys.exit(f"{PAGE} is out of date. Run this again with --write.")
