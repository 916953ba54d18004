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


def test_a_killed_run_resumes_and_ends_as_an_unbroken_one(start_python, run_python, tmp_path):
    command = [*DEMO, "--steps", 96, "--checkpoint"]
    unbroken = run_python(*command, tmp_path / "unbroken")
    killed = start_python(*command, tmp_path / "killed")
    next(line for line in killed.stdout if line.startswith("step    60"))
    killed.kill()
    killed.wait()

    resumed = run_python(*command, tmp_path / "killed")
    assert (resumed.returncode, resumed.stderr) == (0, "")
    assert "Resuming after step 50" in resumed.stdout
    assert losses(resumed.stdout)[1:] == losses(unbroken.stdout)[-3:]
    assert resumed.stdout.split("first words")[1] == unbroken.stdout.split("first words")[1]


def test_a_damaged_checkpoint_gets_one_line(run_python, tmp_path):
    (tmp_path / "shoal-checkpoint.json").write_text("{")
    finished = run_python(*DEMO, "--checkpoint", tmp_path)
    [line] = finished.stderr.splitlines()
    assert finished.returncode == 1
    assert line.startswith(f"shoal: cannot load the checkpoint {tmp_path}")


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
