"""A seeded random permutation of row positions, of which any rank can compute any part."""

import numpy as np
import numpy.typing as npt

Positions = npt.NDArray[np.int64]

# Up to here the permutation is drawn whole. A Feistel network needs halves of several bits.
_MOST_DRAWN = 1 << 16
# Each is two rounds, one for either half.
_ROUND_PAIRS = 4
# So many positions at a time stay in the processor's cache through all rounds.
_BLOCK = 1 << 14


class Permutation:
    """Maps `range(size)` onto itself, in memory that grows with the square root of `size`.

    It is a Feistel network whose round functions are tables of random numbers. A position that
    it maps beyond `size` goes through it again, which is known as cycle walking.
    """

    def __init__(self, size: int, seed: int) -> None:
        # Unlike a `Generator`'s methods, the raw stream is the same in all versions of NumPy.
        draw = np.random.PCG64(seed).random_raw
        self._size = size
        self._drawn = np.argsort(draw(size), kind="stable") if size <= _MOST_DRAWN else None
        self._bits = size.bit_length() // 2
        lows, self._highs = 1 << self._bits, (size >> self._bits) + 1
        self._rounds = [
            (
                (draw(self._highs) % np.uint64(lows)).astype(np.int64),
                (draw(lows) % np.uint64(self._highs)).astype(np.int64),
            )
            for _ in range(_ROUND_PAIRS)
        ]

    def __call__(self, span: range) -> Positions:
        """Where the positions of `span` go."""
        if self._drawn is not None:
            return self._drawn[span.start : span.stop]
        positions = np.arange(span.start, span.stop, dtype=np.int64)
        for start in range(0, len(span), _BLOCK):
            positions[start : start + _BLOCK] = self._mapped(positions[start : start + _BLOCK])
        while len(beyond := np.flatnonzero(positions >= self._size)):
            positions[beyond] = self._mapped(positions[beyond])
        return positions

    def _mapped(self, positions: Positions) -> Positions:
        high, low = positions >> self._bits, positions & ((1 << self._bits) - 1)
        for of_high, of_low in self._rounds:
            low ^= of_high.take(high)
            high -= of_low.take(low)
            high += (high >> 63) & self._highs  # The remainder, without a division.
        return high << self._bits | low
