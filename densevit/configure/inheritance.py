"""Reads a config file and its bases in mmengine's syntax, one level at a time."""

import ast
import re
from copy import deepcopy
from pathlib import Path
from tempfile import TemporaryDirectory
from types import FunctionType, ModuleType
from typing import Any

from mmengine import Config, ConfigDict, fileio
from mmengine.config.utils import RemoveAssignFromAST

from densevit.configure.variables import inherit
from densevit.errors import UserError


def read_values(path: Path) -> dict[str, Any]:
    if ".mim" in path.parts:
        return _stock_values(path)
    with TemporaryDirectory() as folder:
        copy = Path(folder, path.name)
        Config._substitute_predefined_vars(str(path.absolute()), str(copy))
        copy.write_text(copy.read_text("utf-8-sig"), "utf-8")
        if Config._is_lazy_import(str(copy)):  # mmengine's other syntax, which imports its bases
            return Config.fromfile(path, import_custom_modules=False).to_dict()
        Config._substitute_env_variables(str(copy), str(copy))
        placeholders = Config._pre_substitute_base_vars(str(copy), str(copy))
        base = _joined(Config._get_base_files(str(copy)), path)
        edited = deepcopy(base)  # a file may assign to the values in `_base_`
        own = _run(copy, path, edited) if path.suffix == ".py" else fileio.load(copy)
    own = Config._substitute_base_vars(own, placeholders, edited)
    own = {key: value for key, value in own.items() if key not in ("_base_", "_deprecation_")}
    return inherit(base.to_dict(), own, edited.to_dict(), path)


def _stock_values(path: Path) -> dict[str, Any]:
    """The hosts' recipes mean what their own tools read. Their file names state the batch, as in 8xb2."""
    values = Config._file2dict(str(path))[0]
    if named := re.search(r"_(\d+)xb(\d+)", path.name):  # base_batch_size is often absent or inherited
        scaling = values.get("auto_scale_lr") or {}
        values["auto_scale_lr"] = dict(scaling, base_batch_size=int(named[1]) * int(named[2]))
    return values


def _joined(names: list[str], child: Path) -> ConfigDict:
    joined = ConfigDict()
    for name in names:
        path, scope = Config._get_cfg_path(name, str(child))
        values = Config._dict_to_config_dict(read_values(Path(path)), scope)
        if shared := sorted(joined.keys() & values.keys()):
            raise UserError(f"Several bases of {child} set {', '.join(shared)}. Only one may.")
        joined.update(values)
    return joined


def _run(copy: Path, path: Path, base: ConfigDict) -> dict[str, Any]:
    names: dict[str, Any] = {"_base_": base}
    code = RemoveAssignFromAST("_base_").visit(ast.parse(copy.read_bytes(), path))
    exec(compile(code, path, "exec"), names)
    return {
        name: value
        for name, value in names.items()
        if name != "_base_" and not name.startswith("__") and not isinstance(value, FunctionType | ModuleType)
    }
