"""The text to learn, as UTF-8 bytes."""

from pathlib import Path

from shoal._command import CommandError

MIN_CHARACTERS = 200
MAX_CHARACTERS = 200_000_000


def python_reference() -> bytes:
    from pydoc_data.topics import topics

    return "\n".join(topics.values()).encode()


def read_text(path: Path) -> bytes:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_CHARACTERS + 1)
    except OSError as error:
        raise CommandError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise CommandError(f"{path} is not UTF-8 text; save it as UTF-8") from error

    if len(text) > MAX_CHARACTERS:
        raise CommandError(f"{path} is too large: the limit is {MAX_CHARACTERS:,} characters")
    if "\0" in text:
        raise CommandError(f"{path} is not UTF-8 text: it has NUL characters; save it as UTF-8")
    text = text.strip()
    if not text:
        raise CommandError(f"{path} is empty")
    if len(text) < MIN_CHARACTERS:
        raise CommandError(
            f"{path} is too short: it has {len(text)} of the {MIN_CHARACTERS} characters needed"
        )
    return text.encode()
