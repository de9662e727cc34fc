"""The outputs of a sweep. Jobs may run on other machines, so each leaves a record file."""

import json
import shutil
import uuid
from pathlib import Path
from typing import Any

from filelock import FileLock

from anger.evaluation.comparison import UAR
from anger.evaluation.sweep_summary import SweepJob
from anger.experiments.output_files import OutputFiles
from anger.experiments.stored_scores import read_run_scores
from anger.files import encode_text, write_text
from anger.reporting.sweep_report import SUMMARY_FILES, SweepReport
from anger.text import format_csv

_BINARY_METRICS = ["eer", "average_recall", "anger_recall", "false_alarm_rate", "auc", "cllr"]


class Sweep:
    """The job records and the summary files of one sweep command in `directory`."""

    def __init__(self, directory: Path) -> None:
        self.directory, self.jobs_directory = directory, directory / "jobs"
        self.id = uuid.uuid4().hex
        self.outputs = OutputFiles(
            directory, ["results.csv", *SUMMARY_FILES], self.jobs_directory / "anger-sweep.json"
        )
        self._records_directory = self.jobs_directory / f".sweep-{self.id}"

    def add_record(self, job_number: int, record: dict[str, Any]) -> None:
        """Store a job's record and refresh `results.csv`.

        Args:
            job_number: The job's position in the sweep.
            record: `overrides`, and either `error` or `directory`, `ar` and `metrics`.
        """
        text = json.dumps(record | {"number": job_number})
        write_text(self._records_directory / f"{job_number:06}.json", text)
        with FileLock(self._records_directory / "lock"):
            self.outputs.write_files({"results.csv": self._format_table(self._read_records())}, {})

    def write_summary(self) -> SweepReport:
        """Write the final outputs and delete the record files."""
        records = self._read_records()
        report = SweepReport([self._load_job(record) for record in records])
        contents = {"results.csv": self._format_table(records)} | report.create_files()
        self.outputs.write_files(contents, {})
        shutil.rmtree(self._records_directory, ignore_errors=True)
        return report

    def _read_records(self) -> list[dict[str, Any]]:
        paths = sorted(self._records_directory.glob("[0-9]*.json"))
        return [json.loads(path.read_bytes()) for path in paths]

    def _load_job(self, record: dict[str, Any]) -> SweepJob:
        directory, metrics = record.get("directory"), record.get("metrics", {})
        return SweepJob(
            record["number"],
            {key: _format_value(value) for key, value in record["overrides"].items()},
            directory,
            record.get("error"),
            record.get("ar") or None,
            metrics,
            read_run_scores(self.directory / directory) if directory and metrics else None,
        )

    def _format_table(self, records: list[dict[str, Any]]) -> bytes:
        """Return a CSV row for each finished job and condition."""
        results = [
            (record, name, values)
            for record in records
            if "error" not in record
            for name, values in record["metrics"].get("conditions", {"": {}}).items()
        ]
        keys = list(dict.fromkeys(key for record, *_ in results for key in record["overrides"]))
        names = _BINARY_METRICS + [UAR.key] * any(UAR.key in values for *_, values in results)
        rows = [[*keys, "condition", *names, "eer_low", "eer_high", "folder", "training_overlap"]]
        for record, name, values in results:
            cells = [*map(record["overrides"].get, keys), name, *map(values.get, names)]
            cells += values.get("eer_interval") or [None] * 2
            rows.append([*cells, record["directory"], record["metrics"].get("training_overlap")])
        return encode_text(format_csv(rows))


def _format_value(value: Any) -> str:
    """Spell an override's value as the command line does."""
    if isinstance(value, str):
        return value
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False).replace('"', "")
