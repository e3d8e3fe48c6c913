"""Defines the messages of the protocol, and their encoding.

An operation takes one or two round trips through rank 0 of its communicator, the coordinator:

    Enter -> Start                                  small collectives, with values piggybacked
    Enter -> Start -> Data ... -> RankDone -> End   queries and large collectives

`Fail` may replace `RankDone` at any time, and `End` then follows at once. Only `Data` needs credit.

Among many ranks, these trips follow the hierarchy: a rank with children merges their `Enter`s into
an `Entered` and their `RankDone`s into one, and gets the coordinator's messages as `Relayed`.
"""

from collections.abc import Sequence
from enum import IntEnum

import msgspec

from polars_spmd.collectives.protocol.failure import Failure
from polars_spmd.collectives.protocol.ids import IdPath

Buffer = bytes | memoryview
Buffers = Sequence[Buffer]
# The ranks from the first number up to the second, and the payload with which each entered.
PayloadRun = tuple[int, int, bytes | None]


class Weight(IntEnum):
    """How much of the protocol an operation needs. The heaviest rank decides."""

    BRIEF = 0  # Over when it starts.
    STREAMING = 1  # Moves data after it starts, and ends by agreement.
    QUERY = 2  # The same, and waits for admission.


class _Tagged(msgspec.Struct, tag=True, array_like=True):
    pass


class _Keyed(_Tagged):
    key: IdPath


class Enter(_Keyed):
    """The sender has begun an operation. `payload` is piggybacked, and reaches all ranks."""

    kind: str
    digest: str = ""
    weight: Weight = Weight.BRIEF
    payload: bytes | None = None
    timeout: float | None = None
    # Set when the operation failed on this rank before it could be entered.
    failure: Failure | None = None
    # Of a query. Ranks that differ in it differ in their digests.
    priority: int = 0


class Entered(_Tagged):
    """The `Enter`s of several ranks, merged because they differ only in their payloads."""

    enter: Enter
    runs: list[PayloadRun]


class Start(_Keyed):
    """All ranks have entered, with these payloads. If `is_over`, no `End` follows."""

    runs: list[PayloadRun]
    is_over: bool


class RankDone(_Keyed):
    """The sender and all ranks below it have finished their part."""


class Fail(_Keyed):
    """Proposes a failure. The first to reach the coordinator becomes the outcome."""

    failure: Failure


class End(_Keyed):
    """The operation's outcome, the same for all ranks."""

    failure: Failure | None


class Describe(_Keyed):
    """Asks for the text behind a signature's digest."""


class Description(_Keyed):
    """Answers `Describe`."""

    text: str


class Probe(_Tagged):
    """Asks a rank whether it can still enter these operations. Silence means that it can."""

    keys: list[IdPath]


class Absent(_Keyed):
    """Answers a probe: `rank` never will."""

    rank: int
    failure: Failure


class Skipped(_Keyed):
    """Tells a rank that has entered an operation that another one is absent from it."""

    failure: Failure


# What the coordinator tells ranks.
CoordinatorMessage = Start | End | Describe | Probe | Skipped


class Relayed(_Tagged):
    """A coordinator's message for `ranks` of the receiver's subtree, or for all of it."""

    ranks: list[int] | None
    order: CoordinatorMessage


class ScopeFailed(_Tagged):
    """An exception has left a scope on some rank, which fails the operations in it."""

    scope: IdPath
    failure: Failure


class Abandon(_Tagged):
    """A rank has closed the communicator without waiting, which fails all its operations."""

    failure: Failure


class Data(_Keyed):
    """One frame of a stream. Its bytes travel beside the message."""

    index: int
    # The parcel's tag if this frame completes one.
    tag: int | None
    ends_stream: bool
    # Bytes that compression has saved. They count against credit, since the receiver needs them.
    saved: int = 0
    # By the sender's clock, in a frame that is large enough to time.
    sent_at: float | None = None


class WantCredit(_Keyed):
    """A stream has used up its eager allowance."""

    index: int


class Credit(_Keyed):
    """Lets a stream send `size` more bytes."""

    index: int
    size: int
    # The receiver has found the network slow since it last said so.
    is_slow: bool = False


class SendNotice(_Keyed):
    """Announces a point-to-point value, which follows as a stream under `key`."""


class Discard(_Keyed):
    """Tells its sender that a point-to-point value will never be read."""


class PeerRequest(_Tagged):
    """Asks a progress thread about `topic`."""

    serial: int
    topic: str
    body: bytes


class PeerReply(_Tagged):
    """Answers a `PeerRequest`."""

    serial: int
    body: bytes


class Heartbeat(_Tagged):
    """Tells the rank that watches the sender that it is running."""

    # Sent from outside an interpreter that cannot run: expect silence until it can.
    is_stalled: bool = False


class Ping(_Tagged):
    """Asks for an `Alive`."""


class Alive(_Tagged):
    """Answers a `Ping`, or is sent unasked so that all ranks hear from the sender."""


class Lost(_Tagged):
    """Announces that `rank` has died or is out of reach."""

    rank: int
    reason: str
    # False if it may be running still, and only out of reach.
    is_dead: bool


class ExitNotice(_Tagged):
    """The sender will start nothing more. Unless it hangs up, it answers until all have said so."""

    hangs_up: bool = False


class MergedExitNotice(_Tagged):
    """Stands for an `ExitNotice` from each of these ranks."""

    ranks: list[int]


class ShrinkView(_Tagged):
    """The ranks that the sender would leave out of the communicator `parent`."""

    parent: str
    attempt: int
    out: list[int]


class ShrinkDecision(_Tagged):
    """The sender has attached a channel over `members`, or else has failed."""

    parent: str
    attempt: int
    members: list[int]
    failure: Failure | None = None


# What ranks tell the coordinator.
RankReport = Enter | Entered | RankDone | Fail | Description | Absent
StreamMessage = Data | WantCredit | Credit | SendNotice | Discard
AgreementMessage = RankReport | CoordinatorMessage | Relayed | ScopeFailed | Abandon
ChannelMessage = AgreementMessage | StreamMessage | PeerRequest | PeerReply
LivenessMessage = Heartbeat | Ping | Alive | Lost | ExitNotice | MergedExitNotice
NodeMessage = LivenessMessage | ShrinkView | ShrinkDecision
Message = ChannelMessage | NodeMessage

# The communicator's ID, which is empty for a `NodeMessage`, and the message.
Envelope = tuple[str, Message]

encode = msgspec.msgpack.encode
decode = msgspec.msgpack.Decoder(Envelope).decode
