from dataclasses import dataclass

import pytest
import torch

import anymask
import oracle

STATUS = {status.name: status for status in anymask.backends()}


@dataclass
class Target:
    """A back end and an element type."""

    backend: str
    dtype: torch.dtype

    @property
    def device(self):
        return "cpu" if self.backend == "cpu" else "cuda"

    def randn(self, *shape):
        return torch.randn(shape).to(self.device, self.dtype)

    def qkv(self, batch=2, heads=4, q_len=200, kv_len=None, dim=64, kv_heads=None, value_dim=None):
        keys = batch, kv_heads or heads, q_len if kv_len is None else kv_len
        return self.randn(batch, heads, q_len, dim), self.randn(*keys, dim), self.randn(*keys, value_dim or dim)

    def ints(self, values):
        return torch.tensor(values, device=self.device)

    def attention(self, *args, **options):
        return anymask.attention(*args, backend=self.backend, **options)

    def check(self, q, k, v, mask=None, visible=None, deterministic=False, **options):
        """Holds the output and every gradient to the float64 result."""

        def fused(*qkv, **rest):
            return self.attention(*qkv, mask, deterministic=deterministic, **rest)

        oracle.check(fused, q, k, v, visible, backward=True, **options)


def target(backend, dtype):
    reason = STATUS[backend].detail if not STATUS[backend].available else "PyTorch has no GPU"
    usable = STATUS[backend].available and (backend == "cpu" or torch.cuda.is_available())
    skip = pytest.mark.skipif(not usable, reason=reason)
    return pytest.param(Target(backend, dtype), id=f"{backend}-{str(dtype)[6:]}", marks=skip)


GPU_BACKENDS = ["hopper", "portable"]
GPU_TARGETS = [target(name, dtype) for name in GPU_BACKENDS for dtype in (torch.bfloat16, torch.float16)]
GENERIC_TARGETS = [target("generic", dtype) for dtype in (torch.float32, torch.float16)]


@pytest.fixture(params=[target("cpu", torch.float32), target("cpu", torch.bfloat16), *GPU_TARGETS, *GENERIC_TARGETS])
def t(request):
    return request.param


@pytest.fixture(
    params=[target("cpu", torch.float32), *(target(name, torch.float16) for name in GPU_BACKENDS), GENERIC_TARGETS[0]]
)
def one(request):
    """Each back end once."""
    return request.param


@pytest.fixture(params=GPU_TARGETS)
def gpu(request):
    return request.param


@pytest.fixture(params=[target("hopper", dtype) for dtype in (torch.bfloat16, torch.float16)])
def hopper(request):
    return request.param


@pytest.fixture
def cpu():
    return Target("cpu", torch.float32)


needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    return request.param


@pytest.fixture(params=[pytest.param("cuda", marks=needs_gpu)])
def cuda(request):
    return request.param


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
