"""Random expressions over every kind of mask, each with the booleans that its definition gives."""

import random

import torch

from anymask import masks


def listed(chosen, size, heads, q_len, kv_len):
    """What `masks.indices` shows, as [batch, heads, q_len, kv_len]."""
    columns = -(-kv_len // size[1])
    places = chosen.long().where((chosen >= 0) & (chosen < columns), columns)
    grid = chosen.new_zeros(*chosen.shape[:3], columns + 1, dtype=torch.bool).scatter_(3, places, True)
    i, j = (torch.arange(n, device=chosen.device) for n in (q_len, kv_len))
    return grid[:, :, i[:, None] // size[0], j // size[1]].repeat_interleave(heads // chosen.shape[1], 1)


class RandomMasks:
    def __init__(self, seed, device, batch=2, heads=4, kv_heads=2):
        self.rng, self.generator = random.Random(seed), torch.Generator().manual_seed(seed)
        self.device, self.batch, self.heads, self.kv_heads = device, batch, heads, kv_heads

    def draw(self, q_len, kv_len, depth=2, tensors=True):
        """A mask, and its [batch, heads, q_len, kv_len] on the CPU."""
        mask, visible = self.expression(q_len, kv_len, depth, tensors)
        return mask, visible.expand(self.batch, self.heads, q_len, kv_len)

    def expression(self, q_len, kv_len, depth, tensors):
        form = self.rng.choice(["and", "and", "or", "or", "not", "select", "leaf"]) if depth else "leaf"
        if form in ("and", "or"):
            (a, x), (b, y) = (self.draw(q_len, kv_len, depth - 1, tensors) for _ in range(2))
            return (a & b, x & y) if form == "and" else (a | b, x | y)
        if form == "not":
            mask, visible = self.draw(q_len, kv_len, depth - 1, tensors)
            return ~mask, ~visible
        if form == "select" and tensors:
            length = self.rng.randint(1, 300)
            mask, visible = self.draw(length, length, depth - 1)
            rows, columns = (self.ints(0, length, self.batch, n) for n in (q_len, kv_len))
            if self.rng.random() < 0.5:
                rows, columns = rows.sort().values, columns.sort().values
            picked = torch.stack([visible[b][:, rows[b]][:, :, columns[b]] for b in range(self.batch)])
            return mask.select(self.put(rows), length, self.put(columns)), picked
        i, j = torch.arange(q_len)[:, None], torch.arange(kv_len)
        kinds = [self.limits, self.documents, self.positions, self.ragged, self.intervals, self.table, self.function]
        kinds += [self.lists] * 2
        if not tensors or self.rng.random() < 0.25:
            mask, rule = self.constant()
            return mask, rule(i, j, q_len, kv_len)
        return self.rng.choice(kinds)(i, j, q_len, kv_len)

    def ints(self, low, high, *shape):
        return torch.randint(low, high, shape, generator=self.generator)

    def put(self, values, types=(torch.int32, torch.int64)):
        """On the device, in any of these types, and sometimes with odd strides."""
        values = values.to(self.device, self.rng.choice(types))
        return torch.stack([values, values], -1)[..., 1] if self.rng.random() < 0.3 else values

    def flags(self, values):
        return self.put(values, (torch.bool, torch.uint8, torch.int16, torch.int64))

    def axes(self):
        return self.rng.choice([1, self.batch]), self.rng.choice([1, 1, self.kv_heads, self.heads])

    def all_heads(self, visible):
        return visible.repeat_interleave(self.heads // visible.shape[1], 1)

    def constant(self):
        a, b = self.rng.randint(1, 150), self.rng.choice([0, 3, 70, None])
        right = 10**6 if b is None else b
        mask, rule = self.rng.choice([
            (masks.causal(), lambda i, p, j: j <= p),
            (masks.causal("top_left"), lambda i, p, j: j <= i),
            (masks.sliding_window(a), lambda i, p, j: (p - a < j) & (j <= p)),
            (masks.window(a, b), lambda i, p, j: (p - a <= j) & (j <= p + right)),
            (masks.chunked(a), lambda i, p, j: j // a == p // a),
            (masks.prefix(a), lambda i, p, j: j < a),
        ])  # fmt: skip
        return mask, lambda i, j, q_len, kv_len: rule(i, i + kv_len - q_len, j)

    def limits(self, i, j, q_len, kv_len):
        keys, queries = (self.ints(0, n + 1, self.axes()[0], 1, 1, 1) for n in (kv_len, q_len))
        valid = (j >= keys[:, 0, 0]) & (self.ints(0, 20, kv_len) > 0)
        return self.rng.choice([
            (masks.prefix(self.put(keys.flatten())), j < keys),
            (masks.padding(self.put(keys.flatten()), self.put(queries.flatten())), (j < keys) & (i < queries)),
            (masks.keys(self.flags(valid)), valid[:, None, None]),
        ])  # fmt: skip

    def ids(self, length):
        runs = (self.ints(0, self.rng.choice([3, 90]), self.batch, length) == 0).cumsum(1)
        return self.rng.choice([runs, runs % 4 - 1])

    def documents(self, i, j, q_len, kv_len):
        factor, types = self.rng.choice([(1, (torch.int32, torch.int64)), (2**32 - 1, (torch.int64,))])
        columns = self.ids(kv_len) * factor
        if q_len <= kv_len and self.rng.random() < 0.5:
            rows, mask = columns[:, kv_len - q_len :], masks.documents(self.put(columns, types))
        else:
            rows = self.ids(q_len) * factor
            mask = masks.documents(self.put(rows, types), self.put(columns, types))
        return mask, ((rows[:, :, None] == columns[:, None]) & (rows[:, :, None] >= 0))[:, None]

    def positions(self, i, j, q_len, kv_len):
        positions = j - self.ids(kv_len) * 3
        ids = torch.nn.functional.pad((positions.diff() != 1).cumsum(1), (1, 0))
        p = i[:, 0] + kv_len - q_len
        visible = (ids[:, p.clamp(min=0), None] == ids[:, None]) & (p[:, None] >= 0)
        return masks.documents_from_positions(self.put(positions)), visible[:, None]

    def ragged(self, i, j, q_len, kv_len):
        count = self.rng.randint(1, 6)
        rows, columns = (self.ints(0, n + 1, count).sort().values for n in (q_len, kv_len))
        each, rule = self.constant()
        visible = torch.zeros(q_len, kv_len, dtype=torch.bool)
        for n in range(count - 1):
            (q0, q1), (k0, k1) = rows[n : n + 2].tolist(), columns[n : n + 2].tolist()
            visible[q0:q1, k0:k1] = ~rule(i[: q1 - q0], j[: k1 - k0], q1 - q0, k1 - k0)
        return masks.ragged(self.put(rows), self.put(columns), each=~each), visible

    def intervals(self, i, j, q_len, kv_len):
        starts = self.ints(-20, kv_len + 1, *self.axes(), q_len, self.rng.randint(0, 3))
        ends = starts + self.ints(-5, 130, *starts.shape)
        visible = ((starts[..., None] <= j) & (j < ends[..., None])).any(-2)
        return masks.intervals(self.put(starts), self.put(ends)), self.all_heads(visible)

    def table(self, i, j, q_len, kv_len):
        rows, columns = self.rng.choice([(1, 1), (1, 1), (64, 64), (128, 32), (7, 100)])
        grid = self.ints(0, 2, *self.axes(), -(-q_len // rows), -(-kv_len // columns))
        mask = masks.dense(self.flags(grid)) if rows == 1 else masks.blocks(self.flags(grid), (rows, columns))
        return mask, self.all_heads(grid[:, :, i // rows, j // columns].bool())

    def lists(self, i, j, q_len, kv_len):
        rows, columns = self.rng.choice([(1, 1), (1, 1), (1, 4), (1, 64), (1, 128), (64, 64), (7, 50)])
        count = -(-kv_len // columns)
        chosen = self.ints(-1, count + 2, *self.axes(), -(-q_len // rows), self.rng.randint(0, count // 3 + 2))
        visible = listed(chosen, (rows, columns), self.heads, q_len, kv_len)
        return masks.indices(self.put(chosen), (rows, columns)), visible

    def function(self, i, j, q_len, kv_len):
        def rule(b, h, i, j):
            return (i + 2 * j + (b if uses_batch else 0)) % 5 < 3

        uses_batch = self.rng.random() < 0.5
        return masks.from_function(rule), rule(torch.arange(self.batch)[:, None, None, None], 0, i, j)
