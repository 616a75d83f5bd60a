"""examples/climate.py, run as a user would."""

import runpy

import numpy as np
import pytest
from children import ROOT, python
from conftest import need

EXAMPLE = ROOT / "examples" / "climate.py"


@pytest.mark.parametrize("days", [16, pytest.param(360, marks=pytest.mark.huge)])
def test_a_worker_summarises_the_weather(days):
    """The longer weather is more than the worker may hold."""
    need("xarray"), need("distributed")
    out, err = python(EXAMPLE, "--days", days, "--workers", 1, "--memory-limit", "600MB")
    assert int(out.split()[0]) >= 2 * days and "MB on 1 workers of 600MB" in out and "Restarting" not in err
    _, anomaly, unusual, dangerous = out.splitlines()[-1].split()
    # The weather is uniform over 8 K, with a trend of 2 K, so about 6.5% lies over 1.5 deviations.
    assert abs(float(anomaly)) < 1e-3 and 0.04 < float(unusual) < 0.08 and 0 < float(dangerous) < 0.3


def test_the_summary_is_xarrays_own(regions):
    need("distributed")
    xr, example = need("xarray"), runpy.run_path(str(EXAMPLE))
    ds, summarise = example["made_up_weather"](4), example["daily_summary"]
    found, _ = example["analyse"](ds, example["tw"].jit(summarise))
    expected, _ = example["analyse"](ds, summarise)
    xr.testing.assert_allclose(found, expected, atol=1e-4)
    assert len(regions) >= 3 and np.ptp(expected.anomaly.values) > 1.9


def test_a_file_that_cannot_be_read_is_named(tmp_path, monkeypatch):
    need("xarray"), need("distributed")
    monkeypatch.setattr("sys.argv", ["climate.py", "--source", str(tmp_path / "missing.nc")])
    with pytest.raises(SystemExit, match=r"cannot read .*missing\.nc"):
        runpy.run_path(str(EXAMPLE), run_name="__main__")
