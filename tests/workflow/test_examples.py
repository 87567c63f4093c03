import re
import runpy
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_fine_tuning_wins_accuracy_back(tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(sys, "argv", ["", "--epochs", "3", "--output", str(tmp_path / "net.onnx")])
    runpy.run_path(str(EXAMPLES / "fine_tune.py"), run_name="__main__")
    _, calibrated, tuned, file = map(float, re.findall(r"([\d.]+)%", capsys.readouterr().out))
    assert calibrated + 5 < min(tuned, file)
