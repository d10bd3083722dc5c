"""Sets a row's figures against its targets."""

from collections.abc import Iterator
from math import ceil

from densevit.benchmark.measurement import Figures
from densevit.benchmark.setting import Setting
from densevit.benchmark.speed.row import Row


def with_targets(row: Row, result: Figures, setting: Setting, ceiling: float) -> Figures:
    """Adds the speed-up, the targets, the share of the ceiling, and the steps that repay compiling."""
    sides = result["sides"]
    if not sides:
        return result
    seconds = {name: side["time"]["median"] for name, side in sides.items()}
    ours = sides["ours"]
    if "peer" in sides:
        result["speedup"] = seconds["peer"] / seconds["ours"]
    if ours.get("macs"):
        result |= {"ceiling": ceiling, "share_of_ceiling": ours["macs"] / seconds["ours"] / ceiling}
    if "compile_time" in ours:
        saved = seconds.get("eager", 0) - seconds["ours"]
        result["repaid_after"] = ceil(ours["compile_time"] / saved) if saved > 0 else None
    return result | {"targets": list(_targets(row, result, setting))}


def _targets(row: Row, result: Figures, setting: Setting) -> Iterator[Figures]:
    ours, peer = result["sides"]["ours"], result["sides"].get("peer")
    if row.synchronisations is not None:
        yield _at_most("synchronisations", ours["synchronisations"], row.synchronisations)
    if peer is None:
        return
    if least := row.gpu if setting.on_gpu else row.cpu:
        yield dict(figure="speedup", value=result["speedup"], target=least, met=result["speedup"] >= least)
    for figure, most in row.at_most.items():
        yield _at_most(figure, ours[figure] / peer[figure], most)


def _at_most(figure: str, value: float, most: float) -> Figures:
    return dict(figure=figure, value=value, target=most, met=value <= most)
