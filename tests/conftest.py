import gc
import os
from functools import cache

import pytest

os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", HF_HUB_OFFLINE="1", GLOO_SOCKET_IFNAME="lo")
os.environ.update(MLFLOW_DISABLE_TELEMETRY="true")
for name in ("MLFLOW_TRACKING_URI", "MLFLOW_EXPERIMENT_NAME", "MLFLOW_EXPERIMENT_ID"):
    os.environ.pop(name, None)  # the developer's own server
os.environ.setdefault("OMP_NUM_THREADS", "1")  # tests run side by side
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")  # scalar CPU kernels compile in half the time


@pytest.fixture(autouse=True)
def quick_collections():
    """Every run ends with a collection, which takes long over everything that torch has imported."""
    gc.freeze()


@pytest.fixture
def own_wandb_service():
    """A test that calls wandb itself leaves its service's address in the environment, which later ranks inherit."""
    import wandb

    wandb.teardown()
    yield
    wandb.teardown()


@pytest.fixture(scope="session", autouse=True)
def own_token_cache(tmp_path_factory):
    """The user's cache stays as it is. Ranks and commands inherit the variable."""
    os.environ["SCALETRAIN_CACHE"] = str(tmp_path_factory.mktemp("token-cache"))


@pytest.fixture(scope="session")
def ranks():
    """`ranks(n)` is a group of n ranks, shared by all tests."""
    from ranks import Ranks

    groups = []

    @cache
    def group(size):
        groups.append(Ranks(size))
        return groups[-1]

    yield group
    for started in groups:
        started.stop()


def pytest_make_parametrize_id(val, argname):
    """Bytes stay out of test ids. Those of an archive hold the time, and all workers must collect the same ids."""
    return argname if isinstance(val, bytes) else None


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.name not in ("test_hosts.py", "test_slurm.py"))  # they mostly wait
    for item in items:
        if "ranks" in item.fixturenames and not item.get_closest_marker("quick"):
            item.add_marker(pytest.mark.slow)
