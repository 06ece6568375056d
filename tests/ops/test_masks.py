"""`attnkit.masks`, and the tiles that `explain` counts and draws."""

import math
import random
from itertools import product

import pytest
import torch
from torch.nn.attention.flex_attention import create_mask

import attnkit
from attnkit import InputError, masks
from attnkit.testing import oracle

IDS = torch.tensor([[0] * 9 + [4] * 20 + [0] * 11, [1] * 35 + [2] * 5])


def near(grid, kernel, tile=None, whole_tiles=False):
    """From the definition: along each axis, the run of keys that is most nearly centred."""
    places = list(product(*map(range, grid)))
    if tile:
        places.sort(key=lambda place: [x // side for x, side in zip(place, tile, strict=True)])

    def sees(b, i, j):
        if max(i, j) >= len(places):
            return True
        steps = tile if whole_tiles else [1] * len(grid)
        for x, y, size, width, step in zip(places[i], places[j], grid, kernel, steps, strict=True):
            x, y, size, width = (n // step for n in (x, y, size, width))
            start = min(range(size - width + 1), key=lambda first: abs(first + width // 2 - x))
            if y not in range(start, start + width):
                return False
        return True

    return sees


def odd_keys(b, h, i, j):
    return j % 2 == 1


MASKS = {
    "window": (masks.window(3, 2), lambda b, i, j: j in range(i - 3, i + 3)),
    "prefix": (masks.prefix_lm(7), lambda b, i, j: j in range(max(7, i + 1))),
    "prefixes": (masks.prefix_lm(torch.tensor([0, 9])), lambda b, i, j: j < max(9 * b, i + 1)),
    "streaming": (masks.streaming(2, 5), lambda b, i, j: j <= i and (j < 2 or j >= i - 5)),
    "documents": (masks.documents(IDS), lambda b, i, j: IDS[b, i] == IDS[b, j]),
    "shared documents": (masks.documents(IDS[:1]), lambda b, i, j: IDS[0, i] == IDS[0, j]),
    "chunks": (masks.chunks(7), lambda b, i, j: j in range(i - i % 7, i - i % 7 + 7)),
    "dilated": (masks.dilated(3, 7, 3), lambda b, i, j: j - i in (-6, -3, 0, 3)),
    "image": (masks.neighbourhood((5, 7), (3, 4)), near((5, 7), (3, 4))),
    "video": (masks.neighbourhood((3, 3, 4), (1, 2, 3)), near((3, 3, 4), (1, 2, 3))),
    "tiled image": (masks.neighbourhood((6, 6), (3, 5), (2, 3)), near((6, 6), (3, 5), (2, 3))),
    "sliding": (masks.sliding_tiles((6, 6), (3, 4), (1, 2)), near((6, 6), (3, 4), (1, 2), True)),
    "sliding video": (
        masks.sliding_tiles((3, 6, 2), (2, 2, 2), (1, 2, 2)),
        near((3, 6, 2), (2, 2, 2), (1, 2, 2), True),
    ),
    "combined": (
        (odd_keys & masks.causal()) | ~masks.first_keys(38),
        lambda b, i, j: (j % 2 and j <= i) or j >= 38,
    ),
}


@pytest.mark.parametrize("name", MASKS)
def test_a_ready_mask_keeps_what_it_says(name):
    mask, sees = MASKS[name]
    pairs = product(range(2), range(40), range(40))
    expected = torch.tensor([bool(sees(*pair)) for pair in pairs]).view(2, 1, 40, 40)
    q, k, v = torch.randn(3, 2, 1, 40, 8, dtype=torch.float64)
    assert torch.equal(attnkit.attention_weights(q, k, mask) > 0, expected)
    assert torch.equal(create_mask(mask, 2, 1, 40, 40, "cpu"), expected)
    torch.testing.assert_close(attnkit.attention(q, k, v, mask), oracle(q, k, v, expected)[0])


def test_tile_order():
    assert masks.tile_order((2, 4), (2, 2)).tolist() == [0, 1, 4, 5, 2, 3, 6, 7]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: masks.chunks(0), "size is 0"),
        (lambda: masks.documents(IDS.float()), "ids is"),
        (lambda: masks.neighbourhood((4, 4), (5, 3)), "kernel is"),
        (lambda: masks.neighbourhood((4, 4), 3), "kernel is"),
        (lambda: masks.sliding_tiles((4, 4), (3, 2), (2, 2)), "multiple of the tile"),
        (lambda: masks.causal() & IDS, "a function of"),
        (lambda: masks.causal() and masks.chunks(2), "combine masks with &"),
    ],
)
def test_bad_input_is_named(make, message):
    with pytest.raises(attnkit.InputError, match=message):
        make()


def states(visible, side):
    """0 for each empty tile of a matrix, 1 for a full one, 2 for a mixed one."""
    return [
        [int(tile.any()) * (2 - int(tile.all())) for tile in band.split(side, 1)]
        for band in visible.split(side)
    ]


@pytest.mark.parametrize("seed", range(12))
def test_explain_counts_and_draws_the_tiles(seed, device):
    rng = random.Random(seed)
    rows, keys = rng.randint(1, 700), rng.randint(1, 700)
    q, k = (torch.zeros(2, 2, length, 1, device=device) for length in (rows, keys))
    real = torch.arange(keys, device=device) < torch.tensor([[keys], [200]], device=device)
    mask = [
        lambda b, h, i, j: (i // 200 == j // 200) | (j < 140 * (b + h)),
        lambda b, h, i, j: ((i ^ j) & 256) == 0,
        real[:, None, None],
        torch.full((rows, keys), -math.inf, device=device).triu(130),
    ][seed % 4]
    options = rng.choice([{}, {"causal": True}, {"window": (150, 300), "q_offset": 20}])
    visible = attnkit.attention_weights(q, k, mask, **options) > 0
    decision = attnkit.explain(q, k, k, mask, **options)
    found = [state for head in visible.flatten(0, 1) for row in states(head, 128) for state in row]
    shares = [found.count(state) / len(found) for state in range(3)]
    assert decision.tiles.shares == pytest.approx(shares)
    assert f"{100 * shares[0]:.4g}% empty" in str(decision)
    for cells in (3, 20):
        title, *lines = decision.tiles.draw(1, 1, cells=cells).splitlines()
        expected = states(visible[1, 1], int(title.split()[5]))
        assert [[".#+".index(cell) for cell in line.split()] for line in lines] == expected
        assert len(lines) <= cells


def test_explain_takes_each_packed_sequence_apart():
    x, offsets = torch.zeros(384, 1, 1), torch.tensor([0, 256, 256, 384])
    tiles = attnkit.explain(x, x, x, offsets, offsets, mask=masks.causal()).tiles
    assert tiles.shares == pytest.approx((1 / 5, 1 / 5, 3 / 5))
    assert tiles.draw(2, cells=2).splitlines()[1:] == ["+ .", "# +"]
    with pytest.raises(attnkit.InputError, match="batch is 3"):
        tiles.draw(3)


def test_ready_made_masks_compile_and_refuse_and_there_too():
    q, both = torch.randn(1, 2, 20, 8), masks.causal() & masks.window(5)
    compiled = torch.compile(attnkit.attention, backend="aot_eager", fullgraph=True)
    assert torch.equal(compiled(q, q, q, both), attnkit.attention(q, q, q, both))
    with pytest.raises(InputError, match="combine masks"):
        torch.compile(lambda x: attnkit.attention(x, x, x, both and both), backend="eager")(q)
