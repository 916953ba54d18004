"""What the demo must print, however it is started."""

import re
import sys

import pytest
from launchers import run


class Demo:
    """Two ranks save at step 50, and print the mean loss of every 12 steps."""

    command = ("python", "-m", "shoal.demo", "--steps", "96")

    def __init__(self, folder):
        self._losses = self._losses_in(run([sys.executable, *self.command[1:]], folder))
        assert self._losses[-1] < self._losses[0] - 2

    def check(self, output):
        """It must end as a run with no launcher does."""
        assert self._losses_in(output)[-3:] == pytest.approx(self._losses[-3:], abs=0.002), output

    @staticmethod
    def _losses_in(output):
        return [float(loss) for loss in re.findall(r"step +\d+ +loss (\S+)", output)]


@pytest.fixture(scope="session")
def demo(tmp_path_factory):
    return Demo(tmp_path_factory.mktemp("demo"))
