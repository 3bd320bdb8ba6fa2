"""The independent measure of memory, on which the other tests and the benchmarks rely."""

import torch

from benchmarks.activation_referee import peak_bytes


def test_the_peak_is_of_what_is_held_at_once():
    def step():
        kept = torch.empty(1000, dtype=torch.uint8)
        for size in 300, 500, 200:
            torch.empty(size, dtype=torch.uint8)
        return kept

    assert peak_bytes(step) == 1500


def test_freeing_what_an_earlier_profile_left_does_not_lower_the_peak():
    left = []
    assert peak_bytes(lambda: left.append(torch.empty(9000, dtype=torch.uint8))) == 9000

    def step():
        left.clear()  # as the garbage collector may, at any time
        torch.empty(500, dtype=torch.uint8)

    assert peak_bytes(step) == 500
