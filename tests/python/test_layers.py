"""The check that scripts/lint makes."""

import runpy
from pathlib import Path

CHECKS = runpy.run_path(str(Path(__file__).parents[2] / "scripts/check_layers.py"))


def faults(check, folder, name, text):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text(text)
    return [fault.split(": ", 1)[1] for fault in CHECKS[check](folder)]


def test_an_include_from_above_is_found(tmp_path):
    text = '#include "core/view.h"\n#include "plan/band.h"\n'
    assert faults("cpp_faults", tmp_path, "gpu/tile/x.cuh", text) == ["gpu/tile may not include plan"]


def test_an_import_from_above_is_found_also_inside_a_function(tmp_path):
    text = "from ._native import view\ndef f():\n    from . import _drawing\n"
    assert faults("python_faults", tmp_path, "_plan.py", text) == ["_plan may not import _drawing"]
