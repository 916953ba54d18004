"""Spin searches every state of each model, and must find each of the faults planted in it."""

import os
import re
import subprocess
from pathlib import Path

import pytest

FOLDER = Path(__file__).parent


class Verifier:
    def __init__(self, model, size, folder, optimization):
        self.source, self.folder = FOLDER / f"{model}.pml", folder
        self._run("spin", f"-DSIZE={size}", "-a", self.source)
        options = ["-DSAFETY", "-DNOREDUCE", "-DCOLLAPSE", "-DVECTORSZ=4096"]
        self._run("cc", "-w", optimization, *options, "pan.c")

    def _run(self, *command, mutant=0):
        environment = os.environ | {"MUTANT": str(mutant)}
        done = subprocess.run(
            command, cwd=self.folder, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def prove(self):
        report = self._run("./a.out", "-n", "-w20")
        assert "errors: 0" in report, report
        assert not re.search("not completed|depth too small", report), report
        print(re.search(r"\S+ states, stored", report)[0])

    def find_mutants(self):
        names = re.search(r"mtype:fault = \{(.*?)\}", self.source.read_text(), re.DOTALL)[1]
        # Spin numbers them from the end. An index out of range would be the model's own fault.
        for number, name in enumerate(reversed(re.findall(r"\w+", names)), 1):
            report = self._run("./a.out", "-n", "-w20", mutant=number)
            assert re.search("pan:1: (assertion violated (?!- invalid)|invalid end)", report), name


@pytest.mark.parametrize("model", sorted(path.stem for path in FOLDER.glob("*.pml")))
def test_model_and_its_mutants(model, tmp_path):
    verifier = Verifier(model, 2, tmp_path, "-O0")
    verifier.prove()
    verifier.find_mutants()


@pytest.mark.long(suite="spin")
@pytest.mark.parametrize("model", ["staging", "wake_ups", "messages", "bulk_slots", "deaths"])
def test_large_model(model, tmp_path):
    """On three ranks, three records or three bulk slots each."""
    Verifier(model, 3, tmp_path, "-O2").prove()
