"""The manual's quick commands. test_long_commands.py has the others."""

import shlex
from pathlib import Path

from operators import deploy
from snippets import ROOT, runs


@runs("sh", "^make ")
def test_make(snippet, shell):
    """Running a target is its own test, so make need only know what to do."""
    assert shell(f"cd {shlex.quote(str(ROOT))} && {snippet.text}", MAKEFLAGS="n").succeed()


@runs("sh", r'^pip install "\.\[torch]"$|^SHOAL_WITHOUT_TORCH=1 pip install \.$')
def test_pip(snippet):
    """These take minutes, so the targets that install in the same ways stand for them."""
    if "[torch]" in snippet.text:  # The suite git-install.
        assert (
            'pip install --quiet "shoal[torch] @'
            in (ROOT / "tests/machines/install.sh").read_text()
        )
    else:  # The suite paddle.
        assert "SHOAL_WITHOUT_TORCH=1 .venv/bin/uv pip install" in (ROOT / "Makefile").read_text()


@runs("sh", "^shoal job ")
def test_job(snippet, shell):
    Path("kubectl").write_text('#!/bin/sh\ntest "$*" = "apply -f -" && cat > applied.yaml\n')
    Path("kubectl").chmod(0o755)
    shell(snippet.text).succeed()
    pods = deploy(Path("applied.yaml").read_text()).pods
    assert len(pods) > 1 and all("train.py" in pod.command for pod in pods)


@runs("sh", "^shoal doctor")
def test_doctor(snippet, shell):
    doctor = shell(snippet.text)
    assert doctor.wait(120) == ("Problem:" in doctor.output) and "UCX" in doctor.output


@runs("sh", "^SHOAL_VERBOSE=1 shoal run ")
def test_a_setting(snippet, shell):
    Path("train.py").write_text("import shoal\nshoal.init()\n")
    assert shell(snippet.text).succeed().count("shoal: launcher: ") == 2
