"""Everything that ranks say to each other.

An operation takes one or two round trips through rank 0 of its communicator, the coordinator:

    Enter -> Start                                  small collectives, whose values ride along
    Enter -> Start -> Data ... -> Done -> End       queries and large collectives

`Fail` may replace `Done` at any time, and `End` then follows at once. Only `Data` needs credit.

Among many ranks, these trips follow the hierarchy: a rank with children merges their `Enter`s into
an `Entered` and their `Done`s into one, and gets the coordinator's messages as `Relayed`.
"""

from collections.abc import Sequence
from enum import IntEnum

import msgspec

from polars_spmd.collectives.protocol.failure import Failure
from polars_spmd.collectives.protocol.ids import Path

Buffer = bytes | memoryview
Parts = Sequence[Buffer]
# The ranks from the first number up to the second, and the facts with which each of them entered.
Run = tuple[int, int, bytes | None]


class Weight(IntEnum):
    """How much of the protocol an operation needs. The heaviest rank decides."""

    BRIEF = 0  # Over when it starts.
    STREAMING = 1  # Moves data after it starts, and ends by agreement.
    QUERY = 2  # The same, and waits for admission.


class _Message(msgspec.Struct, tag=True, array_like=True):
    pass


class Enter(_Message):
    key: Path
    kind: str
    digest: str = ""
    weight: Weight = Weight.BRIEF
    facts: bytes | None = None
    timeout: float | None = None
    # Set when the operation failed on this rank before it could be entered.
    failure: Failure | None = None


class Entered(_Message):
    """Some ranks have entered alike, but for their facts."""

    enter: Enter
    runs: list[Run]


class Start(_Message):
    key: Path
    runs: list[Run]
    is_over: bool


class Done(_Message):
    key: Path


class Fail(_Message):
    key: Path
    failure: Failure


class End(_Message):
    key: Path
    failure: Failure | None


class Describe(_Message):
    """Asks for the text behind a signature's digest."""

    key: Path


class Description(_Message):
    key: Path
    text: str


class Probe(_Message):
    """Asks a rank whether it can still enter these operations. Silence means that it can."""

    keys: list[Path]


class Absent(_Message):
    """Answers a probe: `rank` never will."""

    key: Path
    rank: int
    failure: Failure


class Skipped(_Message):
    """Tells a rank that has entered an operation that another one is absent from it."""

    key: Path
    failure: Failure


# What the coordinator tells ranks.
Order = Start | End | Describe | Probe | Skipped


class Relayed(_Message):
    """An order for `ranks` of the receiver's span in the hierarchy, or for all of it."""

    ranks: list[int] | None
    order: Order


class ScopeFailed(_Message):
    scope: Path
    failure: Failure


class Abandon(_Message):
    failure: Failure


class Data(_Message):
    """One frame of a stream. Its bytes travel beside the message."""

    key: Path
    index: int
    # The parcel's tag if this frame completes one.
    tag: int | None
    ends_stream: bool


class WantCredit(_Message):
    key: Path
    index: int


class Credit(_Message):
    key: Path
    index: int
    size: int


class Letter(_Message):
    """Announces a point-to-point value, which follows as a stream under `key`."""

    key: Path


class Discard(_Message):
    """Tells its sender that a letter will never be read."""

    key: Path


class Question(_Message):
    """For a higher layer. Its bytes, like those of its `Reply`, travel beside the message."""

    serial: int
    topic: str


class Reply(_Message):
    serial: int


class Ask(_Message):
    """Asks a rank what it is doing."""

    serial: int


class Answer(_Message):
    serial: int
    activity: str


class Heartbeat(_Message):
    # Sent from outside an interpreter that cannot run: expect silence until it can.
    is_stalled: bool = False


class Ping(_Message):
    """Asks for an `Alive`."""


class Alive(_Message):
    pass


class Lost(_Message):
    rank: int
    reason: str
    # False if it may be running still, and only out of reach.
    is_dead: bool


class Goodbye(_Message):
    """The sender will start nothing more. Unless it hangs up, it answers until all have said so."""

    hangs_up: bool = False


class Exits(_Message):
    """Stands for a `Goodbye` from each of these ranks."""

    ranks: list[int]


class ShrinkView(_Message):
    """The ranks that the sender would leave out of the communicator `parent`."""

    parent: str
    attempt: int
    out: list[int]


class ShrinkDecision(_Message):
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
    | Done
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
    | Letter
    | Discard
    | Question
    | Reply
)
NodeMessage = (
    Ask | Answer | Heartbeat | Ping | Alive | Lost | Goodbye | Exits | ShrinkView | ShrinkDecision
)
Message = ChannelMessage | NodeMessage

# The communicator's ID, which is empty for a `NodeMessage`, and the message.
Envelope = tuple[str, Message]

encode = msgspec.msgpack.encode
decode = msgspec.msgpack.Decoder(Envelope).decode
