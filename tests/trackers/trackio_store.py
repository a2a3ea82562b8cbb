"""The store of trackio, which only `scripts/test trackers` installs."""

from pathlib import Path

import trackio
from trackio.sqlite_storage import SQLiteStorage

from tests.trackers.stores import StoredRun


class TrackioStore:
    alert_level = "error"
    write_method = (trackio.Run, "log")

    def __init__(self, directory, session_directory, monkeypatch):
        self.directory, self.runs, self.finished_ids = Path(trackio.utils.TRACKIO_DIR), [], set()
        initialize, finish = trackio.init, trackio.Run.finish

        def record_init(*args, **kwargs):
            self.runs.append(initialize(*args, **kwargs))
            return self.runs[-1]

        def record_finish(run):
            finish(run)
            self.finished_ids.add(run.id)

        monkeypatch.setattr(trackio, "init", record_init)
        monkeypatch.setattr(trackio.Run, "finish", record_finish)

    def start_run(self):
        trackio.init("user")

    def get_active_run(self):
        return trackio.context_vars.current_run.get()

    def log(self, values, step=None):
        trackio.log(values, step)

    def finish_run(self):
        if self.get_active_run():
            trackio.finish()

    close = finish_run

    def read_runs(self):
        runs = []
        for handle in self.runs:
            arguments = {"project": handle.project, "run_id": handle.id}
            run = StoredRun(rows=SQLiteStorage.get_logs(**arguments), is_finished=handle.id in self.finished_ids)
            run.config = SQLiteStorage.get_run_config(run=handle.name, **arguments)
            run.alerts = [(alert["level"], alert["text"]) for alert in SQLiteStorage.get_alerts(**arguments)]
            for row in sorted(run.rows, key=lambda row: row["step"]):
                for key, value in row.items():
                    if isinstance(value, dict):
                        run.pictures[key].append((row["step"], trackio.utils.MEDIA_DIR / value["file_path"]))
                    else:
                        run.scalars[key].append((row["step"], value))
            runs.append(run)
        return runs
