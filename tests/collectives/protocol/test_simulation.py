import functools
from typing import get_args

import pytest

from polars_spmd.collectives.algorithms.all_to_all import AllToAll
from polars_spmd.collectives.protocol.lease import LeasePool, lease_steps
from polars_spmd.collectives.protocol.messages import Message
from tests.collectives.protocol.simulation import planted_bugs, rank, shrinking
from tests.collectives.protocol.simulation.network import Violation
from tests.collectives.protocol.simulation.pairs import known_pairs
from tests.collectives.protocol.simulation.planted_bugs import (
    one_pool_per_process,
    one_pool_per_query,
)
from tests.collectives.protocol.simulation.run import simulate


@pytest.mark.parametrize("first_seed", range(0, 400, 100))
def test_random_programs_keep_every_promise(first_seed):
    for seed in range(first_seed, first_seed + 100):
        simulate(seed)


def first_misdelivery(bug):
    """A seed whose program has no fault, yet gives one operation's message to another."""
    for seed in range(100):
        try:
            simulate(seed, ids=bug, with_faults=False)
        except Violation as violation:
            if "reached the wrong operation" in str(violation):
                return seed, violation
    pytest.fail("the simulation did not notice the planted bug")


@pytest.mark.parametrize("bug", [one_pool_per_process, one_pool_per_query])
def test_a_planted_bug_misdelivers_where_scoped_ids_do_not(bug):
    seed, violation = first_misdelivery(bug)
    assert violation.__notes__ == [
        f"Replay: python -m tests.collectives.protocol.simulation {seed}"
    ]
    simulate(seed, with_faults=False)


def test_a_failing_seed_replays_event_for_event():
    seed, violation = first_misdelivery(one_pool_per_process)
    runs = []
    for _ in range(2):
        events = []
        with pytest.raises(Violation) as replayed:
            simulate(seed, ids=one_pool_per_process, with_faults=False, trace=events.append)
        assert str(replayed.value) == str(violation)
        runs.append(events)
    assert runs[0]
    assert runs[0] == runs[1]


@pytest.mark.parametrize(
    ("leases", "complaint"),
    [
        ((planted_bugs.PoolWithoutQueue, lease_steps), "overlaps the live lease"),
        ((planted_bugs.PoolInOrderOfArrival, lease_steps), "a hang"),
        ((LeasePool, planted_bugs.give_back_after_failure), "the IDs of the failed lease"),
        ((LeasePool, planted_bugs.give_back_unconfirmed), "the IDs of the live lease"),
    ],
    ids=["no queue", "order of arrival", "returned after a failure", "returned unconfirmed"],
)
def test_a_planted_lease_bug_is_caught(leases, complaint):
    for seed in range(400):
        try:
            simulate(seed, leases=leases)
        except Violation as violation:
            if complaint in str(violation):
                simulate(seed)
                return
    pytest.fail("the simulation did not notice the planted bug")


@pytest.mark.parametrize(
    ("name", "bug", "complaint"),
    [
        ("engine.spmd.query.row_order_of", lambda _: "", "reached the wrong operation"),
        ("streaming.dsl.fingerprint.is_self_describing", bool, "reached the wrong operation"),
        ("engine.agreement.credentials.CredentialsSeen.check", lambda *_: None, "both succeeded"),
    ],
    ids=["row order left out", "UDFs given a fingerprint", "credentials not compared"],
)
def test_a_planted_bug_pairs_two_queries_that_differ_in_one_thing(
    monkeypatch, name, bug, complaint
):
    def first_violation():
        for seed in range(400):
            try:
                simulate(seed, with_faults=False)
            except Violation as violation:
                return seed, str(violation)
        pytest.fail("the simulation did not notice the planted bug")

    with monkeypatch.context() as patch:
        patch.setattr(f"polars_spmd.{name}", bug)
        patch.setattr(rank, "known_pairs", functools.cache(known_pairs.__wrapped__))
        seed, violation = first_violation()
    assert complaint in violation
    simulate(seed, with_faults=False)


@pytest.mark.parametrize(
    ("name", "bug", "complaint"),
    [
        ("send_parcels", planted_bugs.send_to_all, "got the wrong item"),
        ("_detect_termination", planted_bugs.expect_no_parcels, "got the wrong item"),
        ("on_stream_end", planted_bugs.count_without_waking, "a hang"),
    ],
    ids=["sent to all ranks", "no wait for the items", "no wake-up"],
)
def test_a_planted_bug_in_alltoall_and_scatter_is_caught(monkeypatch, name, bug, complaint):
    for seed in range(100):
        try:
            with monkeypatch.context() as patch:
                patch.setattr(AllToAll, name, bug)
                simulate(seed, with_faults=False)
        except Violation as violation:
            if complaint in str(violation):
                simulate(seed, with_faults=False)
                return
    pytest.fail("the simulation did not notice the planted bug")


def test_the_programs_use_every_message_and_every_path_of_a_lease():
    unseen = {message.__name__ for message in get_args(Message)}
    unseen |= {"LeaseWrapped", "LeaseRanOut", "LeaseFailed", "LeaseBesideAnotherCommunicators"}

    def cross_off(event):
        unseen.difference_update([name for name in unseen if f" {name}(" in event])

    for seed in range(400):
        if unseen:
            simulate(seed, trace=cross_off)
            shrinking.simulate(seed, trace=cross_off)
    assert not unseen
