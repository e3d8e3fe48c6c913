"""Prepares features on all ranks, and trains a model on them with DistributedDataParallel.

torchrun --nproc-per-node 2 examples/train.py [PARQUET]

The table has an `id`, a `label` of 0 or 1, and numeric features. Without one, rows are made up.
"""

import json
import sys

import numpy as np
import polars as pl
import torch
import torch.distributed as dist
from torch.nn.functional import binary_cross_entropy_with_logits
from torch.nn.parallel import DistributedDataParallel

import polars_spmd as spmd

ROWS, EPOCHS, BATCH_SIZE = 5_003, 3, 64
FEATURES = pl.exclude("id", "label")


def simulate(path: str) -> None:
    """Made-up loans, whose features differ in scale by orders of magnitude."""
    random = np.random.default_rng(0)
    income, age, debt, noise = random.normal(size=(4, ROWS))
    loans = {
        "id": np.arange(ROWS),
        "income": 50_000 + 9_000 * income,
        "age": 45 + 8 * age,
        "debt_ratio": 0.3 + 0.05 * debt,
        "label": (2 * debt - income - age**2 + 1 + 0.3 * noise > 0).astype(np.int8),
    }
    pl.DataFrame(loans).write_parquet(path, row_group_size=1_000)


def prepare(rows: pl.LazyFrame, engine: spmd.SPMDEngine) -> tuple[pl.LazyFrame, pl.LazyFrame]:
    """The training and the test rows. Both are standardised by the training rows alone."""
    is_test = pl.col("id").hash(seed=0) % 5 == 0
    known = FEATURES.filter(~is_test)
    scaled = rows.drop_nulls().with_columns((FEATURES - known.mean()) / known.std())
    scaled = scaled.execute(engine=engine).lazy()  # Kept on the ranks for all epochs.
    return scaled.filter(~is_test), scaled.filter(is_test)


def tensors(batch: pl.DataFrame) -> tuple[torch.Tensor, torch.Tensor]:
    features, labels = batch.select(FEATURES), batch.select("label")
    return features.to_torch(dtype=pl.Float32), labels.to_torch(dtype=pl.Float32)


def fit(rows: pl.LazyFrame, engine: spmd.SPMDEngine) -> tuple[torch.nn.Module, list[float]]:
    """The model, and each epoch's mean loss."""
    width = rows.select(FEATURES).collect_schema().len()
    layers = torch.nn.Linear(width, 16), torch.nn.ReLU(), torch.nn.Linear(16, 1)
    model = DistributedDataParallel(torch.nn.Sequential(*layers))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    losses = []
    for epoch in range(EPOCHS):
        total, count = 0.0, 0
        # Every rank gets as many batches, so the all-reduce in `backward` always has its partners.
        for batch in engine.local_batches(rows, BATCH_SIZE, shuffle=True, seed=epoch):
            features, labels = tensors(batch)
            loss = binary_cross_entropy_with_logits(model(features), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total, count = total + loss.item() * batch.height, count + batch.height
        losses.append(engine.comm.allreduce(total) / engine.comm.allreduce(count))
    return model.module, losses


@torch.no_grad()
def accuracy(model: torch.nn.Module, rows: pl.LazyFrame, engine: spmd.SPMDEngine) -> float:
    right = count = 0
    for batch in engine.local_batches(rows, 16 * BATCH_SIZE):
        features, labels = tensors(batch)
        right += ((model(features) > 0) == labels.bool()).sum().item()
        count += batch.height
    return engine.comm.allreduce(right) / engine.comm.allreduce(count)


if __name__ == "__main__":
    torch.manual_seed(0)
    dist.init_process_group("gloo")
    with spmd.SPMDEngine() as engine:
        path = sys.argv[1] if sys.argv[1:] else "loans.parquet"
        if engine.rank == 0 and not sys.argv[1:]:
            simulate(path)
        engine.comm.barrier()

        train, test = prepare(pl.scan_parquet(path), engine)
        model, losses = fit(train, engine)
        report = {"losses": losses, "test_accuracy": accuracy(model, test, engine)}
        if engine.rank == 0:
            print(json.dumps(report))
    dist.destroy_process_group()
