"""Runs rows one after another, and saves each as it finishes."""

import gc
import json
import sys
import time
import traceback
from collections.abc import Mapping, Sequence
from hashlib import sha256
from pathlib import Path

import torch
from mmengine import Config

from densevit.benchmark.measurement import COUNTS, Figures
from densevit.benchmark.setting import Setting
from densevit.benchmark.speed.ceiling import matmul_ceiling
from densevit.benchmark.speed.report import speed_table, write_report
from densevit.benchmark.speed.row import NotRun, Row, Trial
from densevit.benchmark.speed.targets import with_targets
from densevit.errors import UserError, first_line
from densevit.files import writable_folder, write_json


def run_rows(rows: Sequence[Row], setting: Setting, peers: Mapping[str, Config], out: Path) -> None:
    """A row that fails stops no other, and fails the run at its end. A missed target fails nothing."""
    conditions = setting.describe()
    # Rows measured under other conditions are kept, in tables of their own.
    folder = writable_folder(out / "rows" / sha256(json.dumps(conditions).encode()).hexdigest()[:8])
    ceiling = matmul_ceiling(setting)
    results: list[Figures] = []
    for number, row in enumerate(rows, 1):
        print(f"[{number}/{len(rows)}] {row.name}", end="", file=sys.stderr, flush=True)
        began = time.monotonic()
        results.append({"name": row.name, "setting": conditions} | _run(row, setting, peers, ceiling))
        write_json(folder / f"{row.name}.json", results[-1])
        write_report(out)
        ratio = f"{results[-1]['speedup']:.2f}x, " if "speedup" in results[-1] else ""
        print(f": {ratio}took {time.monotonic() - began:.0f} s", file=sys.stderr)
    print(f"{speed_table(results)}\nWrote speed.md, with the top kernels, and speed.json in {out}")
    if failed := [result["name"] for result in results if "traceback" in result]:
        raise UserError(f"These rows failed: {', '.join(failed)}. Their details are in {out / 'speed.md'}.")


def _run(row: Row, setting: Setting, peers: Mapping[str, Config], ceiling: float) -> Figures:
    # Each count repeats the work, which on a CPU is long, so there only rows with limits count.
    targeted = ["macs", *row.at_most] if row.at_most else []
    targeted += ["synchronisations"] if row.synchronisations else []
    counts = COUNTS if setting.on_gpu else targeted
    torch.manual_seed(0)
    try:
        with setting.applied():
            return with_targets(row, row.run(Trial(setting, peers, counts)), setting, ceiling)
    except NotRun as reason:
        return {"note": f"not run: {reason}"}
    except Exception as error:
        return {"note": f"FAILED: {first_line(error)}", "traceback": traceback.format_exc()}
    finally:
        torch.compiler.reset()  # the next row pays for its own compilation
        gc.collect()
        torch.cuda.empty_cache()
