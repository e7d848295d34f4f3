"""Races jaxq's products on a CPU against llama.cpp, ONNX Runtime and dense float32.

    pip install ".[bench]"
    python benchmarks/cpu.py --chart docs/matmul.svg
    python benchmarks/cpu.py --shapes 4096x4096 --rows 1 8 --formats int4

`cases.py` holds the formats, shapes and targets. The exit status is 1 if a result is wrong or a
format cannot be made, and 130 after Ctrl-C, which still reports what has been measured.
"""

import argparse
import importlib.util
import sys
from pathlib import Path

import jax
from cases import FEW_ROWS, FEW_SHAPES, INT4, OTHERS, ROWS, SHAPES, Case, Shape
from matrix import Heat, Runner
from report import report
from results import Results

# More cases in a race would share more baselines, but take more memory and drift further apart.
CASES_PER_HEAT = 4


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def shape(text: str) -> Shape:
    depth, columns = map(positive, text.split("x"))
    return depth, columns


def names(case: Case) -> set[str]:
    return {case.name, case.name.partition("/")[0]}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add, known = parser.add_argument, sorted(set().union(*map(names, INT4 + OTHERS)))
    add("--shapes", type=shape, nargs="+", metavar="KxN")
    add("--rows", type=positive, nargs="+", metavar="M")
    add("--formats", nargs="+", choices=known, default=known, metavar="F", help=", ".join(known))
    add("--full", action="store_true", help="every shape and row count for every format")
    add("--quick", action="store_true", help="three rounds a race, in place of up to nine")
    add("--worst", type=positive, default=30, metavar="N", help="how many to list with times")
    add("--json", type=Path, metavar="FILE", help="write the results here as they come")
    add("--load", type=Path, metavar="FILE", help="report and chart an earlier --json; run nothing")
    add("--chart", type=Path, metavar="SVG", help="draw the results here")
    arguments = parser.parse_args()
    # Better to find these out now than after the run.
    if arguments.chart and not importlib.util.find_spec("matplotlib"):
        parser.error('--chart needs matplotlib; pip install ".[bench]"')
    for path in (arguments.json, arguments.chart):
        if path and not path.parent.is_dir():
            parser.error(f"the folder {path.parent} does not exist")
    if arguments.load and not arguments.load.is_file():
        parser.error(f"the file {arguments.load} does not exist")
    return arguments


def plan(arguments: argparse.Namespace) -> list[Heat]:
    heats = []
    for group, everywhere in ((INT4, True), (OTHERS, arguments.full)):
        cases = [case for case in group if names(case) & set(arguments.formats)]
        shapes = arguments.shapes or (SHAPES if everywhere else FEW_SHAPES)
        rows = arguments.rows or (ROWS if everywhere else FEW_ROWS)
        heats += [
            Heat(size, cases[start : start + CASES_PER_HEAT], rows)
            for size in shapes
            for start in range(0, len(cases), CASES_PER_HEAT)
        ]
    return heats


def main() -> int:
    arguments, interrupted = parse(), False
    jax.config.update("jax_platforms", "cpu")
    if arguments.load:
        results = Results.load(arguments.load)
    else:
        runner = Runner(arguments.quick)
        results = runner.results
        try:
            for _ in runner.run(plan(arguments)):
                if arguments.json:
                    results.save(arguments.json)
        except KeyboardInterrupt:
            interrupted = True
    print("\n".join(report(results, arguments.worst)))
    if arguments.chart and not interrupted:
        from chart import draw

        draw(results, arguments.chart)
    return 130 if interrupted else int(bool(results.failures))


if __name__ == "__main__":
    sys.exit(main())
