"""What a user does first, run by scripts/check-packages against each installed package."""

from pathlib import Path

import torch

import anymask
from anymask import masks

device, dtype = (
    ("cuda", torch.float16) if torch.cuda.is_available() and anymask.backends()[1].available else ("cpu", torch.float32)
)
q, k, v = (torch.randn(1, 4, 300, 64, device=device, dtype=dtype, requires_grad=True) for _ in range(3))
mask = masks.causal() & masks.documents(torch.arange(300, device=device) // 70)
results = (
    anymask.attention(q, k, v, mask),
    torch.nn.functional.scaled_dot_product_attention(q, k, v, mask.to_dense(1, 1, 300, 300)),
)
ours, theirs = ((out, *torch.autograd.grad(out.sum(), (q, k, v))) for out in results)
torch.testing.assert_close(ours, theirs, atol=0.02, rtol=0.02)
assert (Path(anymask.__file__).parent / "py.typed").exists()
print(f"{anymask.__file__} works on {device} with PyTorch {torch.__version__}")
