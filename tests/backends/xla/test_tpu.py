"""The real TPU compiler, with no TPU. `make test-tpu` installs it and runs these."""

import json
import re

import pytest

from tests import kit
from tests.backends.xla.layouts import TASKS, XLM_R_LARGE, task_options

pytestmark = pytest.mark.tpu


def bytes_per_core(output):
    return int(re.search(r"Memory per TPU core: ([\d,]+) bytes", output)[1].replace(",", ""))


@pytest.mark.parametrize("topology", ["v3-8", "v5e-8"])
@pytest.mark.parametrize("task", [*TASKS[:3], "cedr_knrm", "cedr_pacrr", "cedr_drmm"])
def test_each_task_compiles(options, tmp_path, task, topology):
    changes = {**task_options(task, tmp_path / "task"), "backend": "tpu", "topology": topology, "compile_only": True}
    output, _ = kit.run_script(*options.flags(**changes), HF_HUB_OFFLINE="1")
    assert f"Compiled every graph of the run for {topology}" in output
    assert bytes_per_core(output) > 0


def test_xlm_r_large_with_adamw_fits_a_v2_8_only_if_it_is_sharded(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(XLM_R_LARGE))
    flags = ["--model", str(tmp_path), "--max-seq-length", "192", "--compile-only", "--topology", "v2-8"]
    output, _ = kit.run_script(*flags, HF_HUB_OFFLINE="1")
    assert 2**29 < bytes_per_core(output) < 7.5 * 2**30
    _, errors = kit.run_script(*flags, "--shard-optimizer-state", "false", status=2, HF_HUB_OFFLINE="1")
    assert "does not fit in memory" in errors and "Use --shard-optimizer-state true" in errors
