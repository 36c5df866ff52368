"""A `mask_mod` that is a formula of comparisons is evaluated by words, and must give what its pairs do."""

import operator
import random

import pytest
import torch
from torch.nn.attention.flex_attention import and_masks, or_masks

import anymask
from anymask import _functions, masks

BATCH, HEADS, Q_LEN, KV_LEN = 2, 3, 70, 131


def by_words(function, device):
    indices = [torch.arange(n, device=device) for n in (BATCH, HEADS, Q_LEN, KV_LEN)]
    table = _functions.tabulate_comparisons(function, *indices)
    return None if table is None else unpacked(table)


def by_pairs(function, device):
    return unpacked(_functions.tabulate(function, _functions.Grid(BATCH, HEADS, Q_LEN, KV_LEN, torch.device(device))))


def unpacked(table):
    bits = table[..., None] >> torch.arange(8, device=table.device) & 1
    return bits.flatten(3)[..., :KV_LEN].expand(BATCH, HEADS, Q_LEN, KV_LEN)


def formulas(device):
    ids, widths = torch.randint(-2, 4, (BATCH, KV_LEN), device=device), torch.tensor([3, 0, 40], device=device)
    huge, small, valid = ids * 2**61, ids.to(torch.uint8), ids > 0

    def causal(b, h, i, j):
        return i >= j

    return {
        "causal": causal,
        "window for each head": lambda b, h, i, j: (i - j <= widths[h]) & (widths[h] > j - i),
        "grid": lambda b, h, i, j: ((i // 9 - j // 9).abs() < 3) & (torch.abs(i % 9 - j % 9) <= 1),
        "far": lambda b, h, i, j: (abs(i - j) > 20) ^ (5 - (j - i) >= 0),
        "documents": lambda b, h, i, j: (ids[b, i] == ids[b][j]) | (j < 2),
        "huge ids": lambda b, h, i, j: huge[b, i] < huge[b, j],
        "narrow ids": lambda b, h, i, j: small[b, i] != ids[b, j],
        "flags": lambda b, h, i, j: torch.logical_and(valid[b, j], ~valid[b, i]) | (valid[b, i] == valid[0, j]),
        "dilated": lambda b, h, i, j: ((i + 2 * j + b) % 3 == 1) | ((i - j) % 7 != 0) & (h == 1),
        "where": lambda b, h, i, j: torch.where(i < 30, i == j, j > i) & (i > j - 9).where(j < 50, valid[b, j]),
        "one side": lambda b, h, i, j: j.float().sqrt() < 7,
        "flex": or_masks(and_masks(causal, lambda b, h, i, j: -(j - i) < 8), lambda b, h, i, j: j == 0),
    }


@pytest.mark.parametrize("name", formulas("cpu"))
def test_formulas(device, name):
    function = formulas(device)[name]
    assert torch.equal(by_words(function, device), by_pairs(function, device))


@pytest.mark.parametrize("seed", range(40))
def test_random_formulas(device, seed):
    table = torch.randint(-5, 9, (4, BATCH, KV_LEN), device=device)

    def function(b, h, i, j):
        rng = random.Random(seed)

        def number():
            token = rng.choice([i, j])
            return rng.choice([token % 11, table[rng.randrange(4), b, token], h + 2, rng.randint(-3, 9)])

        def condition(depth):
            if depth:
                joined = rng.choice([operator.and_, operator.or_, operator.xor])(condition(depth - 1), condition(0))
                return ~joined if rng.random() < 0.3 else joined
            sides = [rng.choice([operator.add, operator.sub])(i // 9 - j % 8, number()), number()]
            sides[0] = abs(sides[0]) if rng.random() < 0.3 else sides[0]
            rng.shuffle(sides)
            return getattr(operator, rng.choice(["eq", "ne", "lt", "le", "gt", "ge"]))(*sides)

        return condition(3)

    assert torch.equal(by_words(function, device), by_pairs(function, device))


def in_place(b, h, i, j):
    alias = visible = i >= j
    visible &= j > 3
    return alias


@pytest.mark.parametrize(
    "function",
    [
        lambda b, h, i, j: i * j % 5 == 0,
        lambda b, h, i, j: (i & j) == 0,
        lambda b, h, i, j: i.to(torch.uint8) - j.to(torch.uint8) < 9,
        lambda b, h, i, j: i / 2 < j,
        lambda b, h, i, j: i - j < 2.5,
        lambda b, h, i, j: torch.sub(i, j, alpha=2) < 0,
        lambda b, h, i, j: torch.eye(KV_LEN, dtype=torch.bool)[i, j],
        lambda b, h, i, j: torch.vmap(lambda n: i + n >= j)(torch.arange(3)).all(),
        lambda b, h, i, j: i.clone().add_(1) > j,
        in_place,
    ],
)
def test_any_other_function_is_left_to_its_pairs(function):
    assert by_words(function, "cpu") is None


def test_a_long_function_is_not_asked_about_each_pair(device):
    calls, shape = [], torch.empty(1, 1, 9000, 1, device=device)
    mask = masks.from_function(lambda b, h, i, j: calls.append(0) or (i - j).abs() <= 100)
    assert (
        anymask.plan(mask, shape, shape).stats()[:3] == anymask.plan(masks.window(100, 100), shape, shape).stats()[:3]
    )
    assert len(calls) == 2
