"""speed.md and speed.json, made from every row saved in a folder."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from textwrap import indent

from densevit.benchmark.measurement import Figures
from densevit.benchmark.speed.catalogue import ROWS
from densevit.benchmark.speed.row import Row
from densevit.benchmark.tables import COLUMNS, conditions
from densevit.console import table
from densevit.engine.hardware.timing import Timing, duration
from densevit.files import write_json


def write_report(out: Path) -> None:
    tables = []
    for folder in sorted((out / "rows").iterdir()):
        files = [folder / f"{name}.json" for name in ROWS]
        if results := [json.loads(file.read_text()) for file in files if file.is_file()]:
            tables.append(results)
    summaries = [speed_table(results) for results in tables]
    details = [part for results in tables for result in results for part in _details(result)]
    (out / "speed.md").write_text("\n\n".join(["# Speed", *summaries, *details]) + "\n", encoding="utf-8")
    write_json(out / "speed.json", [result for results in tables for result in results])


def speed_table(results: Sequence[Figures]) -> str:
    rows = [["row", "work", "ours", "peer", "speed-up (target)", "ours over the peer's (limit)", "notes"]]
    for result in results:
        sides = result.get("sides", {})
        times = [str(Timing(**sides[name]["time"])) if name in sides else "" for name in ("ours", "peer")]
        targets = {target["figure"]: target for target in result.get("targets", [])}
        verdict = f" {_verdict(targets.pop('speedup'))}" if "speedup" in targets else ""
        speedup = f"{result['speedup']:.2f}x{verdict}" if "speedup" in result else ""
        limits = (
            f"{key.replace('_', ' ')} {each['value']:.3g} {_verdict(each)}" for key, each in targets.items()
        )
        remarks = "; ".join(limits), "; ".join(_notes(result))
        rows.append([result["name"], result.get("work", ""), *times, speedup, *remarks])
    return f"{table(rows)}\n\n{conditions(results[0]['setting'])}"


def listing(rows: Sequence[Row]) -> str:
    lines = [["row", "GPU speed-up", "CPU speed-up", "at most"]]
    for row in rows:
        limits = [f"{most} of the peer's {figure.replace('_', ' ')}" for figure, most in row.at_most.items()]
        if row.synchronisations is not None:
            limits.append(f"synchronisations: {row.synchronisations}")
        lines.append(
            [row.name, *(f"{least}x" if least else "" for least in (row.gpu, row.cpu)), "; ".join(limits)]
        )
    return table(lines)


def _verdict(target: Figures) -> str:
    return f"({target['target']}{'' if target['met'] else ', MISSED'})"


def _notes(result: Figures) -> Iterator[str]:
    sides = result.get("sides", {})
    if "note" in result:
        yield result["note"]
    if "parameters" in sides.get("peer", {}):
        yield f"peak memory with weights {sides['ours']['peak_memory'] / sides['peer']['peak_memory']:.2f}"
    if "share_of_ceiling" in result:
        yield f"{result['share_of_ceiling']:.0%} of the ceiling"
    if "repaid_after" in result:
        steps = result["repaid_after"]
        repaid = "never repaid" if steps is None else f"repaid in {steps:,} steps"
        yield f"compiles in {duration(sides['ours']['compile_time'])}, {repaid}"
    elif "eager" in sides:
        yield "ours is not compiled"
    if sides.get("ours", {}).get("path"):
        yield sides["ours"]["path"]
    if "compile_time" in sides.get("peer", {}):
        yield f"the peer compiles in {duration(sides['peer']['compile_time'])}"
    if "compiled" in sides:
        yield f"torch.compile: {Timing(**sides['compiled']['time'])}"


def _details(result: Figures) -> Iterator[str]:
    profiled = {name: side for name, side in result.get("sides", {}).items() if "top_kernels" in side}
    if not profiled and "traceback" not in result:
        return
    yield f"## {result['name']}\n\n{conditions(result['setting'])}"
    if "traceback" in result:
        yield indent(result["traceback"], "    ")
        return
    if "error" in result:
        yield f"The outputs differ from the peer's by {result['error']:.0e}."
    if "ceiling" in result:
        yield f"The ceiling is {result['ceiling'] / 1e9:,.0f} G MACs a second."
    figures = [
        [name, *(write(side[key]) if key in side else "" for key, (_, write) in COLUMNS.items())]
        for name, side in profiled.items()
    ]
    yield table([["side", *(heading for heading, _ in COLUMNS.values())], *figures])
    for name, side in profiled.items():
        kernels = [
            [kernel["name"][:90], str(kernel["calls"]), duration(kernel["time"]), f"{kernel['share']:.0%}"]
            for kernel in side["top_kernels"]
        ]
        yield table([[f"top kernels: {name}", "calls", "time", "share"], *kernels])
