"""A device that fails during a run, with real worker processes."""

from histo_platform_tests.processes import with_startup_code

# Stands in for a CUDA error: in the first worker, the second batch and every later one fail.
FAULTY_DEVICE = """
import itertools, pathlib, sys

marker = pathlib.Path(__file__).with_name("has failed")
if "histo_platform.ingest.workers.local" in sys.orig_argv and not marker.exists():
    from histo_platform.encoders.engine import Engine

    embed, batches = Engine._embed, itertools.count()

    def failing(*arguments):
        if next(batches):
            marker.touch()
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        return embed(*arguments)

    Engine._embed = failing
"""


def test_a_device_error_restarts_the_worker_and_costs_no_slide_an_attempt(study, tmp_path):
    study.add_slides(4)
    run = study.command("run", env=with_startup_code(tmp_path, FAULTY_DEVICE))
    assert run.returncode == 0 and "Starting another worker on" in run.stdout + run.stderr
    assert study.sql("SELECT status, count(*) FROM slides GROUP BY ALL") == [("ok", 4)]
