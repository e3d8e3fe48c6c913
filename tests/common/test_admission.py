from polars_spmd.common.admission import AdmissionQueue


def admitted(queue, *arrivals):
    for key, priority in arrivals:
        queue.add(key, priority)
    return list(iter(queue.admit, None))


def test_only_the_same_and_higher_priorities_hold_a_querys_slots():
    queue = AdmissionQueue(2, total=5)
    assert admitted(queue, ("a", 0), ("b", 0), ("c", 0), ("low", -1)) == ["a", "b"]
    assert admitted(queue, ("x", 1), ("y", 1), ("z", 1), ("top", 2)) == ["top", "x"]
    assert admitted(queue, ("fifth", 3), ("sixth", 4)) == ["sixth"]
    for key in ("a", "b", "y", "unknown"):
        queue.remove(key)
    assert admitted(queue) == ["fifth"]
    for key in ("top", "x", "fifth", "sixth"):
        queue.remove(key)
    assert admitted(queue) == ["z", "c"]
    assert queue.has_queued
