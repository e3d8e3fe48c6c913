"""The protocol's tuning constants. Private: tests shrink them to reach rare paths quickly."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class ProtocolConfig:
    """Limits and delays of the protocol. All ranks must have the same."""

    # A query waits while this many of its own or a higher priority run on its communicator.
    max_running_queries: int = 32
    # The most children that a rank has in the hierarchy along which ranks agree.
    fan_out: int = 16
    # Seconds that a rank waits for those below it to enter, before it reports those that have.
    hold: float = 0.02

    # What a stream may send before its receiver has granted credit.
    eager_bytes: int = 64 << 10
    # What a rank may send along the hierarchy in one exchange, in place of opening streams.
    piggyback_bytes: int = 8 << 10
    max_frame_bytes: int = 8 << 20
    # Credit for one stream, shared among its senders, and the least that a sender gets.
    window_bytes: int = 32 << 20
    min_window_bytes: int = 1 << 20

    # Seconds before, and at most between, asking an absent rank whether it will still come.
    first_probe: float = 0.02
    max_probe_interval: float = 1.0
    # Seconds of waiting for a rank before that is logged.
    late_after: float = 30.0
    # Seconds that ranks get to say what they are doing, for a report.
    report_grace: float = 1.0
    # Seconds that a rank which has abandoned a communicator goes on relaying, at most.
    abandon_grace: float = 10.0

    # Seconds of silence after which a rank is lost; `None` where ranks cannot be lost that way.
    lost_after: float | None = 45.0
    # Seconds that the other ranks get to handle a crash or loss before the job is aborted.
    abort_grace: float = 3.0

    @property
    def heartbeat_interval(self) -> float | None:
        return None if self.lost_after is None else self.lost_after / 15
