"""`longstride doctor`. How well it forecasts is a matter for benchmarks/doctor_forecast.py."""

import re

import pytest

from longstride import OptionError, machine
from longstride.benchmark.bandwidth import Bandwidth, measure_bandwidth, weight_bytes
from longstride.cli.doctor import doctor, forecast
from longstride.loading.options import EngineOptions, instruction_set


def test_it_describes_this_machine_with_no_model(longstride, tmp_path):
    code, out, err = longstride("doctor", "--size", "7b", "--size", "0.5 T")
    assert (code, err) == (0, "")
    assert f"instruction set  {instruction_set()} " in out
    assert f"usable cores     {machine.usable_threads()} " in out
    assert f"available of {machine.format_size(machine.total_memory())}\n" in out
    bandwidth = float(re.search(r"read bandwidth +([\d.]+) GB/s", out)[1])
    assert 0 < bandwidth < 5000
    assert re.search(r"\n +7B +[\d.]+ \(3\.7 GB\)\*? +[\d.]+ \(6\.9 GB\)\*? +[\d.]+ \(13 GB\)", out)
    assert re.search(r"\n +0.5 T .*\(931.3 GB\)", out)
    assert max(map(len, out.splitlines()[1:])) <= 80
    assert not list(tmp_path.iterdir())


def test_the_forecast_divides_each_formats_speed_by_its_bytes_and_marks_what_does_not_fit():
    assert [weight_bytes(3200, weights) for weights in ("q4", "q8", "bf16")] == [1800, 3400, 6400]
    bandwidth = Bandwidth(reading=50e9, streaming={"q4": 18e9, "q8": 34e9, "bf16": 4e9})
    lines = forecast(bandwidth, {"1B": 10**9}, available=3 << 29)
    assert " ".join(lines[3].split()) == "1B 30 (536.4 MB) 30 (1013.3 MB) 1.9 (1.9 GB)*"
    assert "* More than the available memory." in lines


def test_it_measures_even_with_no_memory_to_spare():
    bandwidth = measure_bandwidth(EngineOptions(threads=1).make_runtime(), 0)
    assert min(bandwidth.reading, *bandwidth.streaming.values()) > 0


@pytest.mark.parametrize("size", ["8", "8GB", "0B", "-1B", "nanB", "", "8x7B", "9999999B"])
def test_a_size_that_is_no_count_of_parameters_is_refused(size):
    with pytest.raises(OptionError, match="as in 360M or 8B"):
        doctor([size])
