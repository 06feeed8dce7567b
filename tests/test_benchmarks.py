"""Benchmarks are run by hand, so nothing else would notice that a change broke their imports."""

import sys

import pytest

from benchmarks.__main__ import main, scripts


@pytest.mark.parametrize("name", scripts())
def test_it_loads_and_shows_its_options(name, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["benchmarks", name, "--help"])
    with pytest.raises(SystemExit) as ended:
        main()
    assert ended.value.code == 0
    assert "usage:" in capsys.readouterr().out


def test_a_wrong_name_lists_the_right_ones(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["benchmarks", "signal"])
    with pytest.raises(SystemExit, match="no yardstick is named signal"):
        main()
    assert "outside_runs" in capsys.readouterr().out
