"""Profiles context parallelism, and prints when the first rank's exchanges and attention kernels run.

    torchrun --nproc-per-node 2 benchmarks/exchange_overlap.py

Ranks share a GPU if there are too few.
"""

import os

import torch
import torch.distributed as dist
from torch.profiler import ProfilerActivity, profile

import anymask

LENGTH, HEADS, KV_HEADS, DIM = 65536, 32, 2, 128


def main() -> None:
    rank, gpus = int(os.environ["LOCAL_RANK"]), torch.cuda.device_count()
    if int(os.environ["LOCAL_WORLD_SIZE"]) > gpus:  # NCCL allows that only if it takes the ranks for different hosts
        os.environ |= {"NCCL_HOSTID": f"rank-{rank}", "NCCL_SOCKET_IFNAME": "lo"}
    torch.cuda.set_device(rank % gpus)
    dist.init_process_group("nccl", device_id=torch.device("cuda", rank % gpus))
    shard = anymask.distributed.shard(anymask.masks.causal(), LENGTH, device="cuda")
    q, k, v = (
        torch.randn(1, heads, shard.tokens.shape[1], DIM, device="cuda", dtype=torch.bfloat16, requires_grad=True)
        for heads in (HEADS, KV_HEADS, KV_HEADS)
    )
    for _ in range(2):
        with profile(activities=[ProfilerActivity.CUDA]) as trace:
            dist.barrier()
            out = anymask.distributed.attention(q, k, v, shard)
            torch.autograd.grad(out, (q, k, v), out)
            torch.cuda.synchronize()
    kinds = {"SendRecv": "exchange", "ForwardKernel": "forward", "BackwardKernel": "backward"}
    spans = sorted(
        (event.time_range.start, event.time_range.end, kind)
        for event in trace.events() or ()
        for word, kind in kinds.items()
        if word in event.name and event.time_range.elapsed_us() > 100
    )
    for start, end, kind in spans if dist.get_rank() == 0 else ():
        print(f"{kind:<9} from {(start - spans[0][0]) / 1e3:6.1f} to {(end - spans[0][0]) / 1e3:6.1f} ms")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
