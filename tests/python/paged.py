"""Requests in a shuffled cache whose other slots are NaN, and their check against the definition."""

import itertools

import torch

import anymask
import oracle


class Paged:
    def __init__(
        self, t, q_lens, kv_lens, page_size=16, heads=4, kv_heads=2, dim=64, value_dim=None, heads_first=False
    ):
        self.t, self.page_size = t, page_size
        self.q_lens = [q_lens] * len(kv_lens) if isinstance(q_lens, int) else q_lens
        self.offsets = None if isinstance(q_lens, int) else t.ints([0, *itertools.accumulate(q_lens)])
        self.lengths = t.ints(kv_lens)
        batch, length = (len(kv_lens), q_lens) if self.offsets is None else (1, sum(q_lens))
        self.q = t.randn(batch, length, heads, dim).transpose(1, 2)

        counts = [-(-n // page_size) for n in kv_lens]
        table = torch.full((len(kv_lens), max(counts) + 1), -1)
        for b, pages in enumerate(torch.randperm(sum(counts)).split(counts)):
            table[b, : len(pages)] = pages
        self.table = table.to(t.device, torch.int32)

        def cache(dim):
            slots = torch.full((sum(counts) + 1, page_size, kv_heads, dim), torch.nan, device=t.device, dtype=t.dtype)
            for b, n in enumerate(kv_lens):
                slots[self.places(b)] = t.randn(n, kv_heads, dim)
            return slots.transpose(1, 2).contiguous() if heads_first else slots.transpose(1, 2)

        self.k_cache = cache(dim)
        self.v_cache = self.k_cache[..., :512] if dim == 576 else cache(value_dim or dim)

    def places(self, b):
        keys = torch.arange(int(self.lengths[b]), device=self.t.device)
        return self.table[b, keys // self.page_size].long(), keys % self.page_size

    def csr(self):
        counts = -(-self.lengths // self.page_size)
        offsets = torch.nn.functional.pad(counts.cumsum(0), (1, 0))
        last = self.lengths - (counts - 1).clamp(min=0) * self.page_size
        return anymask.CsrPages(offsets, self.table[self.table >= 0], last, int(counts.max()))

    def keys_and_values(self, b):
        return [x.transpose(1, 2)[self.places(b)].transpose(0, 1)[None] for x in (self.k_cache, self.v_cache)]

    def rows(self, x, b):
        return x[b, None] if self.offsets is None else x[:, :, self.offsets[b] : self.offsets[b + 1]]

    def attend(self, mask=None, **options):
        given = {"q": self.q, "k_cache": self.k_cache, "v_cache": self.v_cache, "page_table": self.table}
        given |= {"kv_lengths": self.lengths, "q_offsets": self.offsets, "backend": self.t.backend}
        return anymask.paged_attention(mask=mask, **(given | options))

    def check(self, mask=None, rule=lambda b, p, j: None, result=None, **options):
        """`rule` is given a column of positions and a row of keys."""
        out, lse = result or self.attend(mask, return_lse=True, **options)
        for b in range(len(self.q_lens)):
            q, (k, v) = self.rows(self.q, b), self.keys_and_values(b)
            visible = rule(b, *oracle.positions(q.shape[2], k.shape[2], "cpu"))
            visible = visible if visible is None else visible.to(q.device)
            own = options | ({"bias": self.rows(options["bias"], b)[..., : k.shape[2]]} if "bias" in options else {})
            oracle.check(lambda *_, b=b, **__: self.rows(out, b), q, k, v, visible, **own)
            exact = oracle.attend(q.double(), k.double(), v.double(), visible, **own)[1]
            torch.testing.assert_close(self.rows(lse, b).double(), exact, atol=5e-3, rtol=1e-3)


def causal(b, p, j):
    return j <= p


def tree_rule(parents, p, j):
    """What a tree of these nodes shows, and the positions of the queries and keys by depth."""
    first = len(j) - len(parents)
    sees, depths = torch.eye(len(parents) + 1, dtype=torch.bool), [0] * len(parents)
    for node, parent in enumerate(parents):
        if parent >= 0:
            sees[node] |= sees[parent]
            depths[node] = depths[parent] + 1
    row, column = ((x - first).clamp(min=-1) for x in (p, j))
    by_depth = [x.where(x < first, first + torch.tensor([*depths, 0])[n]) for x, n in ((p, row), (j, column))]
    return (j <= p) & (sees[row, column] | (column < 0)), *by_depth
