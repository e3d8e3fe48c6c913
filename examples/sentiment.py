"""Scores reviews with a small model, which each rank loads once.

    pip install transformers torch
    python examples/sentiment.py

The first run downloads the model, about 270 MB, from the Hugging Face Hub.
"""

import itertools

import polars as pl

import polars_spmd as spmd

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


@spmd.once_per_rank
def classifier():
    from transformers import pipeline

    return pipeline("sentiment-analysis", model=MODEL, device="cpu")


def positivity(texts: pl.Series) -> pl.Series:
    """The probability that each text is positive."""
    verdicts = classifier()(texts.to_list(), batch_size=32, truncation=True)
    return pl.Series(
        [each["score"] if each["label"] == "POSITIVE" else 1 - each["score"] for each in verdicts],
        dtype=pl.Float64,
    )


def made_up_reviews() -> pl.LazyFrame:
    products = ("kettle", "lamp", "backpack", "keyboard")
    opinions = (
        "works beautifully",
        "broke after a week",
        "is a joy to use",
        "was a waste of money",
    )
    rows = [
        (product, f"On day {day}, I can say that the {product} {opinion}.")
        for product, opinion, day in itertools.product(products, opinions, range(1, 31))
    ]
    return pl.LazyFrame(rows, schema=["product", "text"], orient="row")


if __name__ == "__main__":
    score = pl.col("text").map_batches(positivity, pl.Float64, is_elementwise=True)
    scored = made_up_reviews().with_columns(score=score)
    with spmd.ProcessEngine() as engine:
        print(scored.collect(engine=engine).gather_every(30))
        # The ranks still have the model.
        by_product = scored.group_by("product").agg(pl.col("score").mean()).sort("product")
        print(by_product.collect(engine=engine))
