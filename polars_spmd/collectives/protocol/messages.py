"""Everything that ranks say to each other.

An operation takes one or two round trips through rank 0 of its communicator, the coordinator:

    Enter -> Start                                  small collectives, whose values ride along
    Enter -> Start -> Data ... -> RankDone -> End       queries and large collectives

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
# The ranks from the first number up to the second, and the facts with which each of them entered.
RankRun = tuple[int, int, bytes | None]


class Weight(IntEnum):
    """How much of the protocol an operation needs. The heaviest rank decides."""

    BRIEF = 0  # Over when it starts.
    STREAMING = 1  # Moves data after it starts, and ends by agreement.
    QUERY = 2  # The same, and waits for admission.


class _Tagged(msgspec.Struct, tag=True, array_like=True):
    pass


class Enter(_Tagged):
    key: IdPath
    kind: str
    digest: str = ""
    weight: Weight = Weight.BRIEF
    payload: bytes | None = None
    timeout: float | None = None
    # Set when the operation failed on this rank before it could be entered.
    failure: Failure | None = None


class Entered(_Tagged):
    """Some ranks have entered alike, but for their facts."""

    enter: Enter
    runs: list[RankRun]


class Start(_Tagged):
    key: IdPath
    runs: list[RankRun]
    is_over: bool


class RankDone(_Tagged):
    key: IdPath


class Fail(_Tagged):
    key: IdPath
    failure: Failure


class End(_Tagged):
    key: IdPath
    failure: Failure | None


class Describe(_Tagged):
    """Asks for the text behind a signature's digest."""

    key: IdPath


class Description(_Tagged):
    key: IdPath
    text: str


class Probe(_Tagged):
    """Asks a rank whether it can still enter these operations. Silence means that it can."""

    keys: list[IdPath]


class Absent(_Tagged):
    """Answers a probe: `rank` never will."""

    key: IdPath
    rank: int
    failure: Failure


class Skipped(_Tagged):
    """Tells a rank that has entered an operation that another one is absent from it."""

    key: IdPath
    failure: Failure


# What the coordinator tells ranks.
CoordinatorMessage = Start | End | Describe | Probe | Skipped


class Relayed(_Tagged):
    """An order for `ranks` of the receiver's span in the hierarchy, or for all of it."""

    ranks: list[int] | None
    order: CoordinatorMessage


class ScopeFailed(_Tagged):
    scope: IdPath
    failure: Failure


class Abandon(_Tagged):
    failure: Failure


class Data(_Tagged):
    """One frame of a stream. Its bytes travel beside the message."""

    key: IdPath
    index: int
    # The parcel's tag if this frame completes one.
    tag: int | None
    ends_stream: bool


class WantCredit(_Tagged):
    key: IdPath
    index: int


class Credit(_Tagged):
    key: IdPath
    index: int
    size: int


class SendNotice(_Tagged):
    """Announces a point-to-point value, which follows as a stream under `key`."""

    key: IdPath


class Discard(_Tagged):
    """Tells its sender that a letter will never be read."""

    key: IdPath


class PeerRequest(_Tagged):
    """For a higher layer. Its bytes, like those of its `PeerReply`, travel beside the message."""

    serial: int
    topic: str


class PeerReply(_Tagged):
    serial: int


class Heartbeat(_Tagged):
    # Sent from outside an interpreter that cannot run: expect silence until it can.
    is_stalled: bool = False


class Ping(_Tagged):
    """Asks for an `Alive`."""


class Alive(_Tagged):
    pass


class Lost(_Tagged):
    rank: int
    reason: str
    # False if it may be running still, and only out of reach.
    is_dead: bool


class ExitNotice(_Tagged):
    """The sender will start nothing more. Unless it hangs up, it answers until all have said so."""

    hangs_up: bool = False


class MergedExitNotice(_Tagged):
    """Stands for a `ExitNotice` from each of these ranks."""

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


ChannelMessage = (
    Enter
    | Entered
    | Relayed
    | Start
    | RankDone
    | Fail
    | End
    | Describe
    | Description
    | Probe
    | Absent
    | Skipped
    | ScopeFailed
    | Abandon
    | Data
    | WantCredit
    | Credit
    | SendNotice
    | Discard
    | PeerRequest
    | PeerReply
)
NodeMessage = (
    Heartbeat | Ping | Alive | Lost | ExitNotice | MergedExitNotice | ShrinkView | ShrinkDecision
)
Message = ChannelMessage | NodeMessage

# The communicator's ID, which is empty for a `NodeMessage`, and the message.
Envelope = tuple[str, Message]

encode = msgspec.msgpack.encode
decode = msgspec.msgpack.Decoder(Envelope).decode
