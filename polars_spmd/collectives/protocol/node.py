"""One rank: routes messages to its communicators, and speaks for the rank as a whole."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import count, islice

from polars_spmd.collectives.errors import RankLostError, SPMDError
from polars_spmd.collectives.failure import Failure, verdict
from polars_spmd.collectives.protocol import messages as m
from polars_spmd.collectives.protocol.channel import Channel
from polars_spmd.collectives.protocol.heartbeat import HeartbeatRing
from polars_spmd.collectives.protocol.settings import Settings

_MAX_ACTIVITIES = 5


@dataclass(slots=True)
class _Inquiry:
    ranks: Sequence[int]
    report: Callable[[list[str]], None]
    deadline: float
    answers: dict[int, str] = field(default_factory=dict)


class Node:
    """All communicators of a rank share one node, and so one transport.

    After any call into a node or its channels, call `flush`.
    """

    def __init__(
        self,
        rank: int,
        size: int,
        settings: Settings,
        *,
        transmit: Callable[[int, bytes, m.Parts], None],
        clock: Callable[[], float],
        locate: Callable[[], str],
    ) -> None:
        """`locate` says where the rank's program is, for reports on late ranks."""
        self.rank = rank
        self.size = size
        self.settings = settings
        self.clock = clock
        self._transmit = transmit
        self._locate = locate
        self.channels: dict[str, Channel] = {}
        self._to_self: deque[tuple[str, m.Message, m.Parts]] = deque()
        self._inquiries: dict[int, _Inquiry] = {}
        self._serials = count()
        self._heartbeats = HeartbeatRing(self, size)
        self._goodbyes = 0
        self._leaves_when_empty = False
        self.is_temporary = False
        self._departure: Failure | None = None
        self.lost: dict[int, str] = {}
        self.is_dismissed = False

    def attach(self, channel: Channel) -> None:
        """Start routing to `channel`. No rank may use it until all its ranks have done this."""
        self.channels[channel.link.name] = channel
        if self._departure is not None:
            channel.depart(self._departure)
        self._dissolve_if_incomplete(channel)

    def forget(self, channel: str) -> None:
        self.channels.pop(channel, None)

    def depart(self, failure: Failure | None) -> None:
        """The rank's program has ended, through `failure` if there is one."""
        if self._departure is not None:
            return
        for channel in self.channels.values():
            channel.depart(failure or _exited(channel.link.rank))
        self._departure = failure or _exited(self.rank)
        self.send(0, "", m.Goodbye())

    def depart_when_unused(self) -> None:
        """Depart once only the first channel, which served to make the others, is left."""
        self.is_temporary = True

    def leave_when_all_closed(self) -> None:
        """Depart once no channel is left."""
        self._leaves_when_empty = True

    def declare_lost(self, rank: int, reason: str) -> None:
        for peer in range(self.size):
            self.send(peer, "", m.Lost(rank, reason))

    def shut_down(self) -> None:
        """No more messages will be sent or received."""
        self.is_dismissed = True
        for channel in list(self.channels.values()):
            channel.dissolve(verdict(SPMDError, "the communicator's ranks have shut down"))

    def send(self, rank: int, channel: str, message: m.Message, parts: m.Parts = ()) -> None:
        if rank == self.rank:
            self._to_self.append((channel, message, parts))
        elif rank not in self.lost and not self.is_dismissed:
            self._transmit(rank, m.encode((channel, message)), parts)

    def receive(self, source: int, header: bytes, payload: bytes) -> None:
        name, message = m.decode(header)
        self._dispatch(source, name, message, payload)

    def flush(self) -> None:
        """Handle the messages that this rank sent to itself."""
        while self._to_self:
            name, message, parts = self._to_self.popleft()
            self._dispatch(self.rank, name, message, b"".join(parts))

    def tick(self) -> None:
        now = self.clock()
        for channel in self.channels.values():
            channel.tick(now)
        for serial in [key for key, each in self._inquiries.items() if now >= each.deadline]:
            self._conclude(serial)
        if self.is_temporary and len(self.channels) <= 1:
            self.depart(None)
        if self._leaves_when_empty and not self.channels:
            self.depart(None)
        watched = self._heartbeats.watched
        if self._heartbeats.tick(now) and watched not in self.lost:
            self.declare_lost(watched, f"has not answered for {self.settings.lost_after:g} s")

    def is_busy(self) -> bool:
        is_leaving = self._departure is not None
        return is_leaving or any(channel.is_busy() for channel in self.channels.values())

    def inquire(self, ranks: Sequence[int], report: Callable[[list[str]], None]) -> None:
        """Ask `ranks` what they are doing, and pass their answers to `report`."""
        serial = next(self._serials)
        self._inquiries[serial] = _Inquiry(ranks, report, self.clock() + self.settings.report_grace)
        for rank in ranks:
            self.send(rank, "", m.Ask(serial))

    def activity(self) -> str:
        if self._departure is not None:
            return "has finished"
        pending = (text for channel in self.channels.values() for text in channel.activities())
        texts = list(islice(pending, _MAX_ACTIVITIES))
        if more := sum(1 for _ in pending):
            texts.append(f"{more} more")
        return f"{', '.join(texts) or 'in no operation'}; {self._locate()}"

    def _dispatch(self, source: int, name: str, message: m.Message, payload: bytes) -> None:
        if isinstance(message, m.NodeMessage):
            self._on_node_message(source, message)
        # A channel is attached everywhere before it is used, so an unknown one has been closed.
        elif channel := self.channels.get(name):
            channel.receive(channel.link.ranks_by_member[source], message, payload)

    def _on_node_message(self, source: int, message: m.NodeMessage) -> None:
        match message:
            case m.Heartbeat():
                self._heartbeats.on_heartbeat(message)
            case m.Ask():
                self.send(source, "", m.Answer(message.serial, self.activity()))
            case m.Answer():
                if inquiry := self._inquiries.get(message.serial):
                    inquiry.answers[source] = message.activity
                    if len(inquiry.answers) == len(inquiry.ranks):
                        self._conclude(message.serial)
            case m.Lost():
                self.lost.setdefault(message.rank, message.reason)
                for channel in list(self.channels.values()):
                    self._dissolve_if_incomplete(channel)
            case m.Goodbye():
                self._goodbyes += 1
                if self._goodbyes == self.size:
                    for rank in range(self.size):
                        self.send(rank, "", m.Dismiss())
            case m.Dismiss():
                self.shut_down()

    def _conclude(self, serial: int) -> None:
        inquiry = self._inquiries.pop(serial)
        silent = "does not answer: it is frozen, or one call holds the interpreter lock"
        inquiry.report([inquiry.answers.get(rank, silent) for rank in inquiry.ranks])

    def _dissolve_if_incomplete(self, channel: Channel) -> None:
        for member, reason in self.lost.items():
            if (rank := channel.link.ranks_by_member.get(member)) is not None:
                channel.dissolve(verdict(RankLostError, f"rank {rank} {reason}"))


def _exited(rank: int) -> Failure:
    return verdict(RankLostError, f"rank {rank} has exited, so it cannot take part")
