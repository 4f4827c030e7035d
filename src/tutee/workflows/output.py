"""The output folder. It knows the files that Tutee wrote, by content, and touches no others."""

import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from hashlib import file_digest
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from xxhash import xxh3_128

from tutee import files, processes, progress
from tutee.errors import TuteeError, listed
from tutee.files import read_json

FORMAT = 1


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return file_digest(file, xxh3_128).hexdigest()


@contextmanager
def _locked(private: Path, out: Path) -> Iterator[None]:
    made = [path for path in (private, *private.parents) if not path.exists()]
    lock = FileLock(private / "lock", timeout=0)
    try:
        private.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise TuteeError(f"Another run is writing to {out}. Wait for it, or choose another --out.") from None
    except OSError as error:
        raise TuteeError(f"--out {out} cannot be written: {error.strerror}.") from None
    try:
        for path in private.rglob(".*.partial"):  # what a kill left half written
            path.unlink()
        yield
    finally:
        lock.release()
        with suppress(OSError):
            if made and not any(path.name != "lock" for path in private.iterdir()):
                (private / "lock").unlink(missing_ok=True)
                for path in made:
                    path.rmdir()


def _read(path: Path) -> dict[str, Any]:
    """Empty if it is damaged: Tutee then knows of no run to resume, and of no file that it may replace."""
    try:
        content = read_json(path)
    except TuteeError as error:
        progress.say(str(error))
        return {}
    files.refuse_newer(content.get("format"), FORMAT, path)
    return content


class Output:
    """Of several processes, only the first writes."""

    def __init__(self, folder: Path, private: Path, verb: str, shown: Path) -> None:
        self.folder, self.private, self.verb, self._shown = folder, private, verb, shown
        self.ledger = private / "spent"
        """What an unfinished run has spent on an API."""
        self.work = self.private / "work"
        """Checkpoints and what an unfinished run has decided."""
        self._manifest = _read(self.private / "files.json")

    @classmethod
    @contextmanager
    def claim(cls, out: Path | None, verb: str, overwrite: bool, is_file: bool = False) -> Iterator["Output | None"]:
        """Hold a folder, or a file in one, for one run. If the run leaves nothing, neither does this."""
        if out is None:
            yield None
            return
        folder, private = (out.parent, out.with_name(f".{out.name}.tutee")) if is_file else (out, out / ".tutee")
        with ExitStack() as held:
            processes.once(lambda: held.enter_context(_locked(private, out)))()
            processes.refuse_unshared(private, "--out")
            output = cls(folder, private, verb, out)
            output._refuse_replacing(overwrite)
            yield output

    @processes.once
    def _refuse_replacing(self, overwrite: bool) -> None:
        if self._manifest.get("verb", self.verb) != self.verb:
            raise TuteeError(
                f"{self.folder} holds the output of `tutee {self._manifest['verb']}`. Choose another --out."
            )
        if self.finished and not overwrite:
            raise TuteeError(f"{self._shown} holds a finished run. Add --overwrite, or choose another --out.")

    @property
    @processes.once
    def finished(self) -> bool:
        present = any((self.folder / name).exists() for name in self._manifest.get("files", ()))
        return bool(self._manifest.get("finished")) and present

    @processes.once
    def unfinished_run(self) -> dict[str, Any]:
        """What an earlier run remembered, if it got as far as a checkpoint."""
        return _read(self.work / "run.json") if any(self.work.glob("*.pt")) else {}

    @processes.once
    def remember(self, state: dict[str, Any]) -> None:
        """Begin a run, dropping the checkpoints of any earlier one."""
        shutil.rmtree(self.work, ignore_errors=True)
        with files.writing(self._shown):
            self.work.mkdir()
            files.write_text(self.work / "run.json", json.dumps({"format": FORMAT, **state}))

    def _is_ours(self, name: str) -> bool:
        known, path = self._manifest.get("files", {}).get(name), self.folder / name
        inside = path.resolve() == self.folder.resolve() / name  # so neither it nor its folder is a link
        return bool(known) and inside and path.is_file() and _digest(path) in known

    @processes.once
    def refuse_foreign(self, names: list[str]) -> None:
        def taken(name: str) -> bool:
            path = self.folder / name
            blocked = path.parent != self.folder and (path.parent.is_symlink() or path.parent.is_file())
            return blocked or ((path.exists() or path.is_symlink()) and not self._is_ours(name))

        if foreign := sorted(filter(taken, names)):
            raise TuteeError(
                f"Tutee would replace {listed(foreign)} in {self.folder}, which it did not write or which was edited. "
                "Move that away, or choose another --out."
            )

    @processes.once
    def refuse_foreign_within(self, name: str) -> None:
        """For a subfolder whose files are not known yet."""
        inner = self.folder / name
        found = [path for path in inner.rglob("*") if not path.is_dir()] if inner.is_dir() else [inner]
        self.refuse_foreign([path.relative_to(self.folder).as_posix() for path in found])

    @contextmanager
    def _staged(self, write: Callable[[Path], None]) -> Iterator[dict[str, Path]]:
        stage = self.private / "stage"
        shutil.rmtree(stage, ignore_errors=True)
        try:
            with files.writing(self._shown):
                stage.mkdir()
                write(stage)
                yield {path.relative_to(stage).as_posix(): path for path in sorted(stage.rglob("*")) if path.is_file()}
        finally:
            shutil.rmtree(stage, ignore_errors=True)

    @processes.once
    def rehearse(self, write: Callable[[Path], None], others: list[str]) -> None:
        """Find out now, not after training, whether the files can be written and put in place."""
        with self._staged(write) as staged:
            self.refuse_foreign([*others, *staged])

    @processes.once
    def publish(self, write: Callable[[Path], None], finished: bool) -> None:
        """Make the folder hold what `write` makes, in place of what Tutee put there before."""
        with self._staged(write) as staged:
            self.refuse_foreign(list(staged))
            for path in staged.values():
                files.sync(path)
            old: dict[str, list[str]] = self._manifest.get("files", {})
            new = {name: [_digest(path)] for name, path in staged.items()}
            # Both sets count as ours until the last file has moved, wherever a kill falls.
            self._record({name: old.get(name, []) + new.get(name, []) for name in old | new}, finished=False)
            for name in old.keys() - new.keys():
                if not Path(name).is_absolute() and self._is_ours(name):
                    (self.folder / name).unlink()
            for name, path in staged.items():
                (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copymode(self.private / "files.json", path)  # safetensors hides its files from others
                path.replace(self.folder / name)
            self._record(new, finished)
        if finished:
            shutil.rmtree(self.work, ignore_errors=True)
            with suppress(FileNotFoundError):
                os.truncate(self.ledger, 0)  # the run still holds it open

    def _record(self, digests: dict[str, list[str]], finished: bool) -> None:
        self._manifest = {"format": FORMAT, "verb": self.verb, "finished": finished, "files": digests}
        files.write_text(self.private / "files.json", json.dumps(self._manifest))
