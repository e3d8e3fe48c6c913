"""One seed, from its program to the last exit notice."""

import math
import random
from collections.abc import Callable
from contextlib import ExitStack

from polars_spmd.collectives.protocol.config import ProtocolConfig
from polars_spmd.collectives.protocol.lease import LeasePool, lease_steps
from polars_spmd.collectives.protocol.scope_tree import ScopeTree
from tests.collectives.protocol.simulation.leases import LeaseBook, LeaseScheme, Tenant
from tests.collectives.protocol.simulation.ledger import Ledger
from tests.collectives.protocol.simulation.network import Network, Violation, require
from tests.collectives.protocol.simulation.program import Generator
from tests.collectives.protocol.simulation.rank import Rank

# Virtual seconds. Programs take a few.
_PATIENCE = 60.0

# Called once for each rank. The result makes the ID source of each of that rank's communicators.
IdScheme = Callable[[], Callable[[], ScopeTree]]


def simulate(
    seed: int,
    *,
    ids: IdScheme = lambda: ScopeTree,
    leases: LeaseScheme = (LeasePool, lease_steps),
    with_faults: bool = True,
    trace: Callable[[str], None] | None = None,
) -> None:
    """Raise `Violation`, with the seed in a note, if the protocol breaks a promise."""
    try:
        with ExitStack() as cleanup:
            _simulate(random.Random(seed), ids, leases, with_faults, trace, cleanup)
    except Exception as error:
        violation = error if isinstance(error, Violation) else Violation(f"crashed: {error!r}")
        violation.add_note(f"Replay: python -m tests.collectives.protocol.simulation {seed}")
        raise violation from (None if violation is error else error)


def _simulate(
    rng: random.Random,
    ids: IdScheme,
    leases: LeaseScheme,
    with_faults: bool,
    trace: Callable[[str], None] | None,
    cleanup: ExitStack,
) -> None:
    size = rng.choice([1, 2, 2, 3, 3, 3, 4, 4, 5, 6])
    settings = ProtocolConfig(
        max_running_queries=rng.choice([1, 2, 32]),
        # With 1, the hierarchy is a chain: as deep as that of a very large job.
        fan_out=rng.choice([1, 2, 2, 16]),
        eager_bytes=rng.choice([0, 40, 1000]),
        max_frame_bytes=rng.choice([100, 1000]),
        window_bytes=rng.choice([60, 400]),
        min_window_bytes=30,
        late_after=math.inf,
        lost_after=3.0,
    )
    network = Network(rng, size, settings, trace)
    cleanup.enter_context(network.cleanup)
    ledger = Ledger(settings.max_running_queries)
    program = Generator(rng, with_faults).program(size)
    # So few IDs that leases wrap around and run out.
    book = LeaseBook(rng.choice([6, 12, 40]), trace)
    tenants = [Tenant(network, ledger, book, leases) for _ in range(size)]
    ranks = [Rank(network, ledger, rank, ids(), tenants[rank]) for rank in range(size)]
    running = set(range(size))
    for number, rank in enumerate(ranks):
        ended = network.spawn(number, rank.run(program))
        ended.waiters.append(lambda number=number: running.discard(number))

    if with_faults and size > 1 and rng.random() < 0.05:
        network.run_until(lambda: not running, rng.random())
        network.frozen = rng.randrange(size)
        ledger.has_lost_a_rank = True
        running.discard(network.frozen)

    has_ended = network.run_until(lambda: not running, _PATIENCE)
    require(has_ended, f"a hang: {[node.activity() for node in network.nodes]}")
    if network.frozen is None:
        _wind_down(network, ranks)
        for tenant in tenants:
            tenant.check_pool()
    else:
        others = [node for node in network.nodes if node.rank != network.frozen]
        network.run_until(lambda: all(node.lost for node in others), _PATIENCE)
        require(all(list(node.lost) == [network.frozen] for node in others), "wrong rank lost")
    ledger.check_ids()


def _wind_down(network: Network, ranks: list[Rank]) -> None:
    def is_clean() -> bool:
        return all(len(each.node.channels) == 1 and not each.world.records_held() for each in ranks)

    require(network.run_until(is_clean, _PATIENCE), "state of finished work was never freed")
    for node in network.nodes:
        network.after(network.pause(), node.rank, lambda node=node: node.depart(None))
    is_shut_down = network.run_until(lambda: all(n.is_shut_down for n in network.nodes), _PATIENCE)
    require(is_shut_down, "the ranks never shut down")
    require(not any(node.lost for node in network.nodes), "a rank that was alive was declared lost")
