import re
import runpy
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_fine_tuning_wins_accuracy_back(tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(sys, "argv", ["", "--epochs", "3", "--output", str(tmp_path / "net.onnx")])
    runpy.run_path(str(EXAMPLES / "fine_tune.py"), run_name="__main__")
    _, calibrated, tuned, file = map(float, re.findall(r"([\d.]+)%\n", capsys.readouterr().out))
    assert calibrated + 5 < min(tuned, file)


def test_learned_widths_shrink_a_model_that_then_exports(tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(sys, "argv", ["", "--epochs", "4", "--price", "0.02", "--output", str(tmp_path / "net.onnx")])
    runpy.run_path(str(EXAMPLES / "learned_bits.py"), run_name="__main__")
    rows = re.findall(r"([\d.]+)%, (\d+) bits, (\d+) bit", capsys.readouterr().out)
    _, before, _, file = ([*map(float, row)] for row in rows)
    assert file[0] > before[0] - 3
    assert file[1] < 0.7 * before[1]
    assert file[2] < 0.5 * before[2]


def test_a_trained_network_runs_in_micro(tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(sys, "argv", ["", "--epochs", "2", "--output", str(tmp_path)])
    runpy.run_path(str(EXAMPLES / "microcontroller.py"), run_name="__main__")
    accuracy, differing = re.search(r"([\d.]+)%\n.*: (\d+) of", capsys.readouterr().out).groups()
    assert float(accuracy) > 85
    assert differing == "0"
    assert {path.name for path in tmp_path.iterdir()} == {"digits.tflite", "digits.c", "digits.h"}
