"""Matches the ranks' operations on rank 0, admits queries, and decides each outcome."""

from dataclasses import dataclass, field
from functools import partial
from itertools import zip_longest

from polars_spmd.collectives.protocol import messages as m
from polars_spmd.collectives.protocol.failure import Failure, out_of_step
from polars_spmd.collectives.protocol.ids import PLACE, IdPath, show
from polars_spmd.collectives.protocol.link import Link
from polars_spmd.collectives.protocol.relay import Relay, join_runs
from polars_spmd.collectives.protocol.watchdog import Wait, Watchdog
from polars_spmd.common.admission import AdmissionQueue


@dataclass(eq=False, slots=True)
class _OperationRecord:
    wait: Wait
    # The first rank that entered, with which the others are compared.
    first_rank: int
    first: m.Enter
    runs: list[m.PayloadRun] = field(default_factory=list)
    weight: m.Weight = m.Weight.BRIEF
    is_skipped: bool = False
    # Reports from rank 0 and its children, each of which speaks for its branch.
    done: int = 0
    # The two ranks whose digests differ, and their descriptions as they come in.
    dispute: dict[int, str | None] = field(default_factory=dict)
    failure: Failure | None = None


class Coordinator:
    """Holds a record of each operation from its first `Enter` until every rank knows the outcome.

    A failure is therefore remembered exactly as long as some rank may still ask about it. The
    coordinator works whether or not rank 0 itself has reached the operation.
    """

    def __init__(self, link: Link, relay: Relay, watchdog: Watchdog) -> None:
        self._link = link
        self._relay = relay
        self._watchdog = watchdog
        self._records: dict[IdPath, _OperationRecord] = {}
        self._queries = AdmissionQueue[IdPath](link.settings.max_running_queries)

    def __len__(self) -> int:
        return len(self._records)

    def clear(self) -> None:
        self._records.clear()
        self._queries.clear()

    def on_entered(self, entered: m.Entered) -> None:
        enter, rank = entered.enter, entered.runs[0][0]
        key, now = enter.key, self._link.now()
        record = self._records.get(key) or self._open_record(rank, enter, now)
        for start, stop, _ in entered.runs:
            record.wait.missing.difference_update(range(start, stop))
        record.wait.limit(now, enter.timeout)
        if record.failure is not None:
            self._relay.send_down(_ranks(entered.runs), m.End(key, record.failure))
            self._forget_if_settled(key, record)
            return

        record.runs += entered.runs
        record.weight = max(record.weight, enter.weight)
        if enter.failure is not None:
            self._end(key, enter.failure)
        elif enter.kind != record.first.kind:
            self._mismatch(key, {record.first_rank: record.first.kind, rank: enter.kind})
        elif enter.digest != record.first.digest and not record.dispute:
            record.dispute = {record.first_rank: None, rank: None}
            self._relay.send_down(sorted(record.dispute), m.Describe(key))
        elif not (record.wait.missing or record.is_skipped or record.dispute):
            if record.weight is m.Weight.QUERY:
                self._queries.add(key, record.first.priority)
                self._admit()
            else:
                self._start(key)
        if not record.wait.missing:
            self._watchdog.end(record.wait)

    def on_done(self, message: m.RankDone) -> None:
        if record := self._undecided(message.key):
            record.done += 1
            if record.done > len(self._link.hierarchy.children):
                self._end(message.key, None)

    def on_fail(self, message: m.Fail) -> None:
        self._end(message.key, message.failure)

    def on_description(self, rank: int, message: m.Description) -> None:
        if record := self._undecided(message.key):
            record.dispute[rank] = message.text
            texts = {party: text for party, text in record.dispute.items() if text is not None}
            if len(texts) == 2:
                self._mismatch(message.key, texts)

    def on_absent(self, message: m.Absent) -> None:
        record = self._records.get(message.key)
        if record is None or message.rank not in record.wait.missing:
            return
        record.wait.missing.remove(message.rank)
        if record.failure is not None:
            self._forget_if_settled(message.key, record)
        elif not record.is_skipped:
            # The rank may have left its scope through an exception, which is the better report. The
            # ranks that entered have been sent that exception already, so let one of them choose.
            record.is_skipped = True
            record.wait.expire = None
            self._relay.send_down([record.first_rank], m.Skipped(message.key, message.failure))

    def _open_record(self, rank: int, enter: m.Enter, now: float) -> _OperationRecord:
        key, everyone = enter.key, set(range(self._link.size))

        def title() -> str:
            return f"{enter.kind} {self._link.name}{show(key)}"

        wait = Wait(key, title, everyone, partial(self._end, key), now, is_relayed=True)
        self._watchdog.begin(wait)
        record = self._records[key] = _OperationRecord(wait, rank, enter)
        return record

    def _undecided(self, key: IdPath) -> _OperationRecord | None:
        record = self._records.get(key)
        return record if record is not None and record.failure is None else None

    def _admit(self) -> None:
        while (key := self._queries.admit()) is not None:
            self._start(key)

    def _start(self, key: IdPath) -> None:
        record = self._records[key]
        is_over = record.weight is m.Weight.BRIEF
        self._relay.send_down(None, m.Start(key, join_runs(record.runs), is_over))
        if is_over:
            del self._records[key]

    def _end(self, key: IdPath, failure: Failure | None) -> None:
        record = self._undecided(key)
        if record is None:
            return
        has_all = not record.wait.missing and not record.is_skipped
        self._relay.send_down(None if has_all else _ranks(record.runs), m.End(key, failure))
        record.runs.clear()
        record.failure = failure
        record.wait.expire = None
        self._forget_if_settled(key, record)
        self._queries.remove(key)
        self._admit()

    def _forget_if_settled(self, key: IdPath, record: _OperationRecord) -> None:
        if not record.wait.missing:
            self._watchdog.end(record.wait)
            del self._records[key]

    def _mismatch(self, key: IdPath, texts: dict[int, str]) -> None:
        (rank_a, text_a), (rank_b, text_b) = sorted(texts.items())
        (place_a, text_a), (place_b, text_b) = _place_and_rest(text_a), _place_and_rest(text_b)
        message = f"rank {rank_a} and rank {rank_b} differ at {self._link.name}{show(key)}"
        if lines := _first_difference(text_a, text_b):
            message += (
                f":\n  rank {rank_a}: {lines[0]}{place_a}\n  rank {rank_b}: {lines[1]}{place_b}"
            )
        else:
            message += f", in a detail that their descriptions do not show:\n{text_a[:2000]}"
        self._end(key, out_of_step(message))


def _ranks(runs: list[m.PayloadRun]) -> list[int]:
    return sorted(rank for start, stop, _ in runs for rank in range(start, stop))


def _place_and_rest(text: str) -> tuple[str, str]:
    first, _, rest = text.partition("\n")
    return (f"  ({first})", rest) if first.startswith(PLACE) else ("", text)


def _first_difference(text_a: str, text_b: str, width: int = 400) -> list[str]:
    for lines in zip_longest(text_a.splitlines(), text_b.splitlines(), fillvalue="(nothing more)"):
        if lines[0] != lines[1]:
            column = next(i for i, (a, b) in enumerate(zip_longest(*lines)) if a != b)
            start = max(0, column - width // 2)
            return [("..." if start else "") + line[start : start + width] for line in lines]
    return []
