"""One real Ray for each pytest process, which talks to no other host. Only this imports it."""

import atexit
import contextlib
import functools
import os
import shutil
import sys
import tempfile

import pytest

from benchmarks.folders import REPOSITORY
from benchmarks.peers.isolation import local_settings

# More than the machine may have. They only count how many actors Ray will place.
CPUS = 8


@functools.cache
def started_ray():
    # Ray reads some of its settings when it is imported.
    assert "ray" not in sys.modules, "get Ray from started_ray(), and never import it"
    cleanup = contextlib.ExitStack()
    atexit.register(cleanup.close)
    # Not pytest's folder, whose path is too long for Ray's sockets.
    folder = tempfile.mkdtemp(prefix="ray")
    cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
    settings = cleanup.enter_context(local_settings()) | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(REPOSITORY), os.getenv("PYTHONPATH")])),
        "RAY_prestart_worker_first_driver": "0",
        "RAY_enable_worker_prestart": "0",
        # Or other tests' use of memory could end these tests' actors.
        "RAY_memory_monitor_refresh_ms": "0",
    }
    # Ray's processes inherit them all. Other tests get their own home and proxies back.
    with pytest.MonkeyPatch.context() as patch:
        for name, value in settings.items():
            if name.startswith("RAY_"):
                os.environ[name] = value
            elif value is None:
                patch.delenv(name, raising=False)
            else:
                patch.setenv(name, value)
        patch.delenv("POLARS_MAX_THREADS", raising=False)
        import ray

        ray.init(
            address="local",
            num_cpus=CPUS,
            num_gpus=0,
            object_store_memory=200 << 20,
            include_dashboard=False,
            log_to_driver=False,
            _temp_dir=folder,
        )
    cleanup.callback(ray.shutdown)
    assert ray.util.get_node_ip_address() == "127.0.0.1"
    return ray


def on_actor(actor, function, *arguments):
    return started_ray().get(actor.__ray_call__.remote(function, *arguments), timeout=60)
