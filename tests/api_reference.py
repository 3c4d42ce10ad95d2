"""Checks docs/api.md against the public headers: api_reference.py [--write]"""

import re
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PAGE = ROOT / "docs/api.md"
START = """# C++ API

```sh
fulmen --help ModelCheckpoint   # what a built-in class's options mean
```

This page lists every public name, by header. All are in the namespace `fulmen`.
**All else is internal**, and may change in any release: `fulmen::detail`, the headers under
`fulmen/detail`, and what is marked "Internal".

Most programs need only `<fulmen/fulmen.h>`. A class that a config can name has a struct of options,
which the [option reference](options.md) explains. Where no constructor is shown, it takes that
struct: `StepLR(StepLROptions)`, `Accuracy(ClassMetricOptions)`, or
`AdamW(parameters, AdamWOptions)`. Functions that only override another are left out.

<!-- tests/api_reference.py writes this page from the headers. -->
"""
GROUPS = {
    "cli": "Configs and prediction",
    "trainer": "The Trainer, modules and hooks",
    "plugins": "Precision plugins",
    "precision": "Gradients and autocast",
    "data": "Data",
    "optim": "Optimizers and schedules",
    "metrics": "Metrics",
    "callbacks": "Built-in callbacks",
    "models": "Built-in models",
    "distributed": "Strategies",
    "core": "Errors, options and state",
    "backend": "Forward passes and devices",
}
# These lean on clang-format, which puts each declaration's end at the indentation of its start.
HIDDEN = [
    r"^#(?:.*\\\n)*.*\n",
    r"^namespace detail \{\n\n(?:.*\n)*?\}  // namespace detail\n",
    r"^namespace (?!fulmen \{)[\w:]+ \{\n(?:.*\n)*?\}(?:  // namespace [\w:]+)?\n",
    r"^(?:namespace fulmen \{|\}  // namespace fulmen)\n",
    r"^(?:///.*\n|template <>\n)*(?:class|struct) detail::.*\{\n(?:.*\n)*?\};\n",
    r"^ private:\n(?:.*\n)*?(?=\};| public:| protected:)",
    r"^(?:class|struct|enum class) \w+(?: : \w+)?;\n",
    r"^ *// NOLINT.*\n",
    r"^ *FULMEN_.*\n",
    r"^  using (\w+)::\1;\n",
]
BASES = {
    "BuiltInData|TableModule|AnswerTable": "DataModule",
    r"(?:PlainOptimizer|AdamWith|OptimizerWith)<\w+>": "torch::optim::Optimizer",
    r"SchedulerWith<\w+>": "LrScheduler",
    "CountingMetric|RankingMetric": "Metric",
    "LearnedClip": "Callback",
    "LanguageModel": "Module",
}
MEMBER = re.compile(r"((?:^  //.*\n)*)^  (?=[\w~\[]).*\n(?:^(?:   |  \}).*\n)*", re.MULTILINE)
NEEDLESS = re.compile(
    r"\boverride\b| = delete;|^  (?:virtual )?~|void describe\(|&& other\)|friend |detail::\w+&",
    re.MULTILINE,
)
BODY = re.compile(r"\)((?: const| &)*)(?:\s+: .*?)? \{.*\}\n", re.DOTALL)


def member(match: re.Match[str]) -> str:
    comment, code = match[1], match[0].removeprefix(match[1])
    if not re.match(r"  (?:struct|class|enum) ", code):
        code = BODY.sub(r")\1;\n", code)
    return "" if "/// Internal." in comment or NEEDLESS.search(code) else comment + code


def declarations(header: Path) -> str:
    text = header.read_text()
    if "namespace fulmen {" not in text:
        return ""
    for pattern in HIDDEN:
        text = re.sub(pattern, "", text, flags=re.MULTILINE)
    text = MEMBER.sub(member, text)
    text = re.sub(r"\) \{\n(?:(?: .*)?\n)*?\}\n", ");\n", text)
    text = re.sub(r"(,| :)\s+public detail::Has\w+", "", text)
    for internal, public in BASES.items():
        text = re.sub(f"detail::(?:{internal})", public, text)
    text = re.sub(r"\n+(?=\n\};)|(?<=:\n)\n+", "", re.sub(r"\n{3,}", "\n\n", text))
    is_only_comments = all(line.startswith("//") for line in text.splitlines() if line)
    return "" if is_only_comments else text.strip()


def page() -> str:
    lines = (ROOT / "cmake/public_headers.txt").read_text().splitlines()
    listed = {line for line in lines if not line.startswith("#")}
    parts = [START]
    for folder, title in GROUPS.items():
        parts.append(f"## {title}\n")
        for header in sorted((ROOT / folder).rglob("*.h")):
            name, code = str(header.relative_to(ROOT)), declarations(header)
            if code and name not in listed:
                sys.exit(f"{name} has public names. List it in cmake/public_headers.txt:\n{code}")
            if code:
                parts.append(f"### `<fulmen/{name}>`\n\n~~~cpp\n{code}\n~~~\n")
    return "\n".join(parts)


if __name__ == "__main__":
    if "--write" in sys.argv:
        PAGE.write_text(page())
    elif PAGE.read_text() != page():
        sys.exit(f"{PAGE} is out of date. Run this again with --write.")
