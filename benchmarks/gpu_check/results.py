"""The archive that holds every log and result of the check."""

import json
import shutil
import zipfile
from pathlib import Path
from typing import Any

# A longer file keeps its start and its end, so that the archive stays far below 16 MiB.
MAX_FILE_BYTES = 2**20
_OUTCOME = "outcome.json"


class Results:
    """Jobs write into `folder`, and `save` copies it to the archive.

    Stages that an earlier run left in the archive stay there until they are run again.
    """

    def __init__(self, archive: Path, folder: Path) -> None:
        self.archive, self._folder = archive, folder
        archive.parent.mkdir(parents=True, exist_ok=True)
        folder.mkdir()
        if zipfile.is_zipfile(archive):
            with zipfile.ZipFile(archive) as earlier:
                earlier.extractall(folder)

    def begin_stage(self, name: str) -> Path:
        shutil.rmtree(self._folder / name, ignore_errors=True)
        (self._folder / name).mkdir()
        return self._folder / name

    def record(self, stage: str, outcome: dict[str, Any]) -> None:
        (self._folder / stage / _OUTCOME).write_text(json.dumps(outcome, indent=1))
        self.save()

    def summary(self) -> str:
        outcomes = [json.loads(path.read_text()) for path in self._folder.glob(f"*/{_OUTCOME}")]
        lines = []
        for outcome in sorted(outcomes, key=lambda each: each["began"]):
            for job, verdict in outcome["jobs"].items():
                lines.append(f"{outcome['stage'] + '/' + job:36} {verdict}")
        return "\n".join(lines)

    def save(self) -> None:
        """The archive is replaced in one step, so it is complete even if this process is killed."""
        draft = self.archive.with_name(f"{self.archive.name}.part")
        (self._folder / "summary.txt").write_text(self.summary() + "\n")
        with zipfile.ZipFile(draft, "w", zipfile.ZIP_DEFLATED) as archive:
            for path in sorted(self._folder.rglob("*")):
                try:
                    content = _shortened(path)
                except (IsADirectoryError, FileNotFoundError):  # a running job may rename a file
                    continue
                archive.writestr(str(path.relative_to(self._folder)), content)
        draft.replace(self.archive)


def _shortened(path: Path) -> bytes:
    with path.open("rb") as file:
        if (size := path.stat().st_size) <= MAX_FILE_BYTES:
            return file.read()
        kept = MAX_FILE_BYTES // 2 - 100
        start = file.read(kept)
        file.seek(size - kept)
        return b"%s\n[%d bytes are left out]\n%s" % (start, size - 2 * kept, file.read(kept))
