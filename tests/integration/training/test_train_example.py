"""`examples/train.py` trains one model on all rows."""

import json

import polars as pl
import pytest

from tests.engine.cli.support import write_script
from tests.support.mpi_launch import PROJECT
from tests.support.torchrun import torchrun

pytest.importorskip("torch")

# Runs the example as it is, and notes what each rank was given and has learnt.
OBSERVER = """
    import json, runpy, warnings
    import polars_spmd as spmd

    warnings.simplefilter("error", spmd.FallbackWarning)
    plain, passes = spmd.SPMDEngine.local_batches, []

    def noting(*arguments, **options):
        passes.append([])
        for batch in plain(*arguments, **options):
            passes[-1] += batch["id"].to_list()
            yield batch

    spmd.SPMDEngine.local_batches = noting
    example = runpy.run_path({example!r}, run_name="__main__")
    weights = [each.tolist() for each in example["model"].parameters()]
    with open(f"rank-{{example['engine'].rank}}.json", "w") as file:
        json.dump([weights, passes], file)
"""


def test_two_ranks_learn_the_same_model_from_every_row_once_an_epoch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = OBSERVER.format(example=str(PROJECT / "examples" / "train.py"))
    report = json.loads(torchrun([write_script(tmp_path, source)], tmp_path, timeout=110).stdout)

    first, second, third = report["losses"]
    assert first > second > third
    assert report["test_accuracy"] > 0.85
    notes = (json.loads((tmp_path / f"rank-{rank}.json").read_text()) for rank in range(2))
    weights, passes = zip(*notes, strict=True)
    assert weights[0] == weights[1]
    *epochs, tested = (ours + theirs for ours, theirs in zip(*passes, strict=True))
    ids = pl.read_parquet("loans.parquet")["id"].to_list()
    assert [sorted(epoch + tested) for epoch in epochs] == [ids] * 3
    assert epochs[0] != epochs[1]
    assert 0.15 < len(tested) / len(ids) < 0.25
