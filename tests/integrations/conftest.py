import pytest

import greenprof as gp
from tests.support.trackers import GRAMS_PER_KWH, WATTS, MlflowStore


@pytest.fixture(autouse=True)
def no_telemetry(monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("DO_NOT_TRACK", "true")


@pytest.fixture
def cpu_sensor(clock, powercap, monkeypatch):
    """A CPU that draws `WATTS` on the simulated clock, on a grid that emits `GRAMS_PER_KWH`."""
    monkeypatch.setenv("GREENPROF_INTENSITY", str(GRAMS_PER_KWH))
    assert gp.configure()["intensity"] == GRAMS_PER_KWH
    with powercap.drawing({powercap.zone("intel-rapl:0", "package-0"): WATTS}):
        yield


@pytest.fixture(scope="session")
def mlflow_database(tmp_path_factory):
    """Making its tables takes seconds, so the tests share one."""
    return tmp_path_factory.mktemp("mlflow") / "store.db"


@pytest.fixture
def mlflow_store(request, mlflow_database, tmp_path, monkeypatch):
    """An experiment of the test's own, which is also where transformers' reporter logs."""
    monkeypatch.chdir(tmp_path)
    store = MlflowStore(f"sqlite:///{mlflow_database}", experiment=tmp_path.name)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", store.uri)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", store.experiment)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", store.experiment_id)  # or MLflow would set it for good
    yield store
    store.end_active_run()
