"""MLflow, through a client of its own. Accelerate's tracker would take over the process's active run."""

import math
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from scaletrain.config.loading import to_json
from scaletrain.config.schema import Config
from scaletrain.config.urls import hide_password, hide_password_in, password_is_hidden
from scaletrain.errors import ScaletrainError, UsageError
from scaletrain.reporting.metrics.throughput import MEASURED
from scaletrain.reporting.settings import flattened, without_secrets
from scaletrain.reporting.sinks.mlflow_names import accepted_name, accepted_value
from scaletrain.reporting.sinks.sink import Ending, Sink, numbers

# The run's tags, by which a later start finds it and learns what it lacks.
_RUN_ID = "scaletrain.run_id"
_COMPLETE = "scaletrain.complete_to_step"  # it has every row up to this one
_HIGHEST = "scaletrain.highest_step"  # and none after this one
_CHANGED = "changed."  # before the key of a parameter, which can't be changed itself

_STATUS = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}
_BATCH = 1000  # metrics


class Mlflow(Sink):
    """Every start of a run logs to the same MLflow run.

    MLflow can't take a value back. So of a step that is repeated, it gets only the values that have changed.
    """

    def __init__(self, config: Config, folder: Path, run_id: str, step: int) -> None:
        super().__init__(config, folder, run_id, step)
        import mlflow

        self._mlflow = mlflow
        self._config = config
        self._run_id = run_id
        self._first_step = step
        self._uri = _tracking_uri(config.log.mlflow.tracking_uri, mlflow.get_tracking_uri())
        if hide_password(self._uri) != self._uri:  # MLflow would print it. The run's end restores the environment.
            os.environ["MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT"] = "true"
        with self._without_password():
            self._client = mlflow.MlflowClient(self._uri)  # this makes a local store, and calls no server
        self._is_file_store = urlsplit(self._uri).scheme in ("", "file")
        self._id = ""  # MLflow's for the run
        self._first_new_step = 0
        self._highest = -1
        self._highest_at_start = -1
        self._earlier: dict[str, dict[int, float]] = {}  # by metric and step: what repeated steps are compared with
        self._metrics: list[Any] = []
        self._samples: list[Path] = []
        self._last_step: int | None = None  # of the rows that wait to be sent
        self._has_gap = False

    def open(self) -> None:
        with self._without_password():
            run = self._find_or_create_run()
            self._id = run.info.run_id
            self._client.update_run(self._id, status="RUNNING", name=self._config.log.mlflow.run_name)
            self._store_config(run)
            self._highest = self._highest_at_start = int(run.data.tags.get(_HIGHEST, -1))
            complete = min(int(run.data.tags.get(_COMPLETE, -1)), self._first_step)
            self._client.set_tag(self._id, _COMPLETE, complete, synchronous=True)
        self.next_step = self._first_new_step = complete + 1

    def log(self, row: dict[str, Any]) -> None:
        step = row["step"]
        now = int(1000 * time.time())
        with self._sending():
            for name, value in numbers(row).items():
                key = accepted_name(name, self._is_file_store)
                if step > self._highest_at_start or self._is_news(key, step, value):
                    self._metrics.append(self._mlflow.entities.Metric(key, value, now, step))
        self._samples += [path for _, path in self.samples(row)]
        self._last_step = step
        if len(self._metrics) >= _BATCH:
            self.flush()

    def flush(self) -> None:
        """The two tags surround the rows, so that they are true wherever a kill comes."""
        if self._last_step is None:
            return
        step, metrics, samples = self._last_step, self._metrics, self._samples
        self._last_step = None
        self._metrics = []
        self._samples = []
        with self._sending():
            if step > self._highest:
                self._client.set_tag(self._id, _HIGHEST, step, synchronous=True)
                self._highest = step
            self._client.log_batch(self._id, metrics=metrics, synchronous=True)
            for path in samples:
                self._client.log_artifact(self._id, str(path), "samples")
            if not self._has_gap:
                self._client.set_tag(self._id, _COMPLETE, step, synchronous=True)

    def close(self, ending: Ending) -> None:
        with self._without_password():
            self._client.set_terminated(self._id, _STATUS[ending])

    def _find_or_create_run(self) -> Any:
        experiment = self._experiment_id()
        found = self._client.search_runs([experiment], f"tags.`{_RUN_ID}` = '{self._run_id}'", max_results=1)
        if found:
            return found[0]
        name = self._config.log.mlflow.run_name or self.folder.absolute().name
        return self._client.create_run(experiment, tags={_RUN_ID: self._run_id}, run_name=name)

    def _experiment_id(self) -> str:
        name = self._config.log.mlflow.experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME")
        chosen_id = os.environ.get("MLFLOW_EXPERIMENT_ID")  # mlflow.set_experiment sets it too
        if chosen_id and not name:
            return chosen_id
        name = name or "scaletrain"
        if self._client.get_experiment_by_name(name) is None:
            try:
                return self._client.create_experiment(name)
            except self._mlflow.MlflowException as error:
                if error.error_code != "RESOURCE_ALREADY_EXISTS":  # another run may have made it just now
                    raise
        return self._client.get_experiment_by_name(name).experiment_id

    def _store_config(self, run: Any) -> None:
        """A parameter keeps its first value. While the config has another, a tag shows that."""
        settings = without_secrets(to_json(self._config))
        params = {}
        tags = {}
        for name, value in settings["log"]["mlflow"]["tags"].items():
            tags[accepted_name(name, self._is_file_store)] = accepted_value(value)
        for name, value in flattened(settings).items():
            key = accepted_name(name, self._is_file_store)
            if key not in run.data.params:
                params[key] = accepted_value(value)
            elif run.data.params[key] != accepted_value(value):
                tags[_CHANGED + key] = accepted_value(value)
        entities = self._mlflow.entities
        self._client.log_batch(
            self._id,
            params=[entities.Param(key, value) for key, value in params.items()],
            tags=[entities.RunTag(key, value) for key, value in tags.items()],
            synchronous=True,
        )
        for key in run.data.tags.keys() - tags.keys():
            if key.startswith(_CHANGED):
                self._client.delete_tag(self._id, key)

    def _is_news(self, key: str, step: int, value: float) -> bool:
        """Whether MLflow lacks this value of a step that an earlier start may have sent."""
        if key not in self._earlier:
            history = sorted(self._client.get_metric_history(self._id, key), key=lambda metric: metric.timestamp)
            self._earlier[key] = {each.step: each.value for each in history if each.step >= self._first_new_step}
        stored = self._earlier[key].get(step)
        if stored is None:
            return True
        # The machine's figures differ whenever a step is repeated.
        if key.startswith(MEASURED) or (math.isnan(stored) and math.isnan(value)):
            return False
        return not math.isclose(stored, value, rel_tol=1e-5)  # another layout rounds in other ways

    @contextmanager
    def _sending(self) -> Iterator[None]:
        """After rows are lost, the next start goes over everything from there on again."""
        try:
            with self._without_password():
                yield
        except Exception:
            self._has_gap = True
            raise

    @contextmanager
    def _without_password(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise ScaletrainError(hide_password_in(str(error), self._uri)) from None


def _tracking_uri(given: str | None, default: str) -> str:
    """A URI that was read back from a run's files lacks its password, which MLFLOW_TRACKING_URI may have."""
    if not given or given == hide_password(default):
        return default
    if password_is_hidden(given):
        raise UsageError(
            f"log.mlflow.tracking_uri is {given}, since a run's files don't keep the password. Give the whole URI "
            "again with --set, or in MLFLOW_TRACKING_URI."
        )
    return os.path.expanduser(given)
