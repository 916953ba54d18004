import os
import re

import pytest

from shoal.demo.text import MAX_CHARACTERS, read_text

DEMO = ["-m", "shoal.demo"]
TEXT = "[bold]Ça va? The quick brown fox\njumps over the lazy dog.\n" * 20


def losses(output):
    return [float(loss) for loss in re.findall(r"^step +\d+ +loss (\S+)$", output, re.MULTILINE)]


def test_the_loss_falls_on_the_default_text(run_python):
    finished = run_python(*DEMO, "--steps", 24)
    assert (finished.returncode, finished.stderr) == (0, "")
    first, *_, last = losses(finished.stdout)
    assert last < first - 1.5


def test_the_sample_continues_the_users_text(run_python, tmp_path):
    path = tmp_path / "my text.txt"
    path.write_bytes(TEXT.encode())
    finished = run_python(*DEMO, "--text", path, "--steps", 60)
    assert finished.returncode == 0, finished.stderr
    assert TEXT[:40] in finished.stdout


@pytest.mark.parametrize(
    "saved",
    ["\ufeff" + TEXT, TEXT.replace("\n", "\r\n"), TEXT.replace("\n", "\r"), TEXT[:-1]],
    ids=["bom", "crlf", "cr", "no-final-newline"],
)
def test_ways_of_saving_give_the_same_text(tmp_path, saved):
    path = tmp_path / "text.txt"
    path.write_bytes(saved.encode())
    assert read_text(path) == TEXT[:-1].encode()


def make_huge(path):
    path.touch()
    os.truncate(path, 100 * MAX_CHARACTERS)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda path: None, "No such file"),
        (lambda path: path.mkdir(), "Is a directory"),
        (lambda path: path.write_bytes(b""), "is empty"),
        (lambda path: path.write_bytes(b"\xef\xbb\xbf\r\n"), "is empty"),
        (lambda path: path.write_bytes(b"Hello"), "too short"),
        (lambda path: path.write_bytes(TEXT.encode("cp1252")), "not UTF-8"),
        (lambda path: path.write_bytes(TEXT.encode("utf-16")), "not UTF-8"),
        (lambda path: path.write_bytes("text ".encode("utf-16-le") * 100), "not UTF-8"),
        (make_huge, "too large"),
    ],
)
def test_bad_text_gets_one_line_before_training(run_python, tmp_path, make, cause):
    path = tmp_path / "text.txt"
    make(path)
    finished = run_python(*DEMO, "--text", path)
    assert (finished.returncode, finished.stdout) == (1, "")
    [line] = finished.stderr.splitlines()
    assert str(path) in line
    assert cause in line
