"""The fork in which a dataset is sampled."""

import time

from scaletrain.launch.isolation import in_isolation


def busy_for(seconds):
    end = time.process_time() + seconds
    while time.process_time() < end:
        pass
    yield "done"


def test_a_read_that_is_at_work_is_not_cut_off():
    assert in_isolation(lambda: busy_for(2.5), 1.0) == ["done"]


def test_a_read_that_stands_still_is_ended():
    assert in_isolation(lambda: [time.sleep(1000)], 0.1) == []
