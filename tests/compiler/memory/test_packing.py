import itertools
import random

from hypothesis import given
from hypothesis import strategies as st

from tritonexec.compiler.memory.packing import Block, height, pack, peak

triples = st.tuples(st.integers(0, 40), st.integers(0, 30), st.integers(1, 12))
block_lists = st.lists(triples.map(lambda t: Block(t[0], t[1], t[1] + t[2])), max_size=30)


def network(seed, length):
    """Each step makes one value, which is read soon, or now and then much later."""
    rng = random.Random(seed)
    lives = [rng.choice([2, 2, 2, 2, 3, 3, 5, 8, 20]) for _ in range(length)]
    return [Block(rng.choice([1, 2, 3, 4, 4, 12, 16]), step, step + life) for step, life in enumerate(lives)]


@given(block_lists)
def test_blocks_that_are_live_together_do_not_overlap(blocks):
    for (a, x), (b, y) in itertools.combinations(zip(blocks, pack(blocks)), 2):
        together = max(a.start, b.start) < min(a.stop, b.stop)
        assert not together or max(x, y) >= min(x + a.size, y + b.size)


@given(block_lists)
def test_the_peak_is_the_busiest_step(blocks):
    assert peak(blocks) == max(sum(b.size for b in blocks if b.start <= t < b.stop) for t in range(50))
    assert height(blocks, pack(blocks)) >= peak(blocks)


def test_networks_pack_within_a_tenth_of_the_peak():
    for seed in range(40):
        blocks = network(seed, 60)
        assert height(blocks, pack(blocks)) <= 1.1 * peak(blocks), seed


def test_another_order_is_tried_where_largest_first_wastes_room():
    blocks = [Block(size, step, step + 2) for step, size in enumerate([4, 3, 3, 4])]
    assert height(blocks, pack(blocks)) == 7


def test_long_and_wide_plans():
    chain = [Block(8, step, step + 2) for step in range(5000)]
    assert height(chain, pack(chain)) == 16
    fan_in = [Block(1 + step % 7, step, 5001) for step in range(5000)]
    assert height(fan_in, pack(fan_in)) == peak(fan_in)
