"""Counts, from the plans, how evenly 8 ranks would share each mask at 16k tokens, and what they would send."""

from anymask import distributed
from anymask._bench.workloads import Workload, causal, full, masked

RANKS, LENGTH, HIDDEN = 8, 16384, 2048

if __name__ == "__main__":
    all_gather = (RANKS - 1) * LENGTH * HIDDEN * 2 * 2 / 1e6  # keys and values, in 16 bits
    print(f"An all-gather sends {all_gather:.0f} MB for each layer's forward pass.")
    plain: list[Workload] = [make(make.__name__, 1, 16, LENGTH, 128) for make in (full, causal)]
    for w in *plain, *masked("cpu", 0, (LENGTH, HIDDEN, 128)):
        if w.batch == 1 and w.length == LENGTH:
            dealt = distributed.deal(w.mask(), w.length, RANKS)
            print(f"{w.name:<18} busiest over mean {dealt.imbalance:.3f}, sent {dealt.share_sent * all_gather:4.0f} MB")
