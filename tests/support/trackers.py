"""Reads back what reached real TensorBoard and MLflow stores. Each series is a list of (step, value)."""

import pytest
import torch

import greenprof._util.threads

WATTS, GRAMS_PER_KWH = 50, 360
SAMPLE_S = 0.2  # the longest time between two samples, by which a figure in the middle of a run may lag


def tensorboard_series(folder, prefix):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    (events_folder,) = {path.parent for path in folder.rglob("events.out.tfevents.*")}
    events = EventAccumulator(str(events_folder)).Reload()
    tags = [tag for tag in events.Tags()["scalars"] if tag.startswith(prefix)]
    return {tag.removeprefix(prefix): [(event.step, event.value) for event in events.Scalars(tag)] for tag in tags}


class MlflowStore:
    def __init__(self, uri, experiment):
        import mlflow

        self.uri, self.experiment, self.client = uri, experiment, mlflow.MlflowClient(uri)
        self.experiment_id = self.client.create_experiment(experiment)

    def only_run(self):
        (run,) = self.client.search_runs([self.experiment_id])
        return run

    def series(self, prefix):
        import mlflow

        mlflow.flush_async_logging()
        run, series = self.only_run(), {}
        for key in filter(lambda key: key.startswith(prefix), run.data.metrics):
            history = self.client.get_metric_history(run.info.run_id, key)
            in_order = sorted(history, key=lambda metric: (metric.step, metric.timestamp))
            series[key.removeprefix(prefix)] = [(metric.step, metric.value) for metric in in_order]
        return series

    def end_active_run(self):
        import mlflow

        mlflow.end_run()


def steps_of(points):
    return [step for step, _ in points]


def values_of(points):
    return [value for _, value in points]


def check_energy(series, elapsed_s):
    """Power, energy and carbon against watts × time, for logs at these times. The last log is exact."""
    joules = [WATTS * seconds for seconds in elapsed_s]
    logged_j = values_of(series["energy_j"])
    assert logged_j == pytest.approx(joules, abs=WATTS * SAMPLE_S * 1.01)
    assert logged_j[-1] == pytest.approx(joules[-1])
    assert values_of(series["carbon_g"]) == pytest.approx([energy_j / 3.6e6 * GRAMS_PER_KWH for energy_j in logged_j])
    assert values_of(series["power_w"]) == pytest.approx([WATTS] * len(joules), rel=0.01)
    assert series.keys().isdisjoint({"energy_estimate_j", "carbon_estimate_g", "gpu_memory_bytes", "cost"})


def hooks_and_threads():
    """What an open profile changes."""
    threads = [thread.name for thread in list(greenprof._util.threads.running) if thread.name.startswith("greenprof")]
    return torch.nn.Module.__call__, torch.autograd.backward, torch.autograd._engine_run_backward, threads
