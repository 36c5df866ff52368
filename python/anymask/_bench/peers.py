"""Other libraries' attention, each called in its fastest way. A peer gives None for a problem that it cannot state.

What a peer must be told of a mask is made here, outside the timed call.
"""

import functools
import importlib
import importlib.util
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from .steps import Batch
from .timing import Call
from .workloads import Workload

Attend = Callable[..., Tensor]  # of q, k and v

# The most tokens for which a mask is spelled out, pair by pair.
_LONGEST = 40000


def dense_bias(w: Workload, queries: Tensor) -> Tensor | None:
    """What the options add to the scores of some queries."""
    given, distance = w.options, torch.arange(w.kv_length, device=queries.device) - queries[:, None]
    if "relative_bias" in given:
        reach = given["relative_bias"].shape[-1] // 2
        return given["relative_bias"].float()[None, :, 0, distance.clamp(-reach, reach) + reach]  # type: ignore[no-any-return]
    if "alibi_slopes" in given:
        return -given["alibi_slopes"][:, None, None] * distance.abs()  # type: ignore[no-any-return]
    return given["bias"].expand(-1, -1, w.length, -1)[:, :, queries] if "bias" in given else None


def _length_first(attend: Callable[..., Any]) -> Attend:
    def call(*qkv: Tensor) -> Tensor:
        out = attend(*(x.transpose(1, 2) for x in qkv))
        result: Tensor = out[0] if isinstance(out, tuple | list) else out
        return result.transpose(1, 2)

    return call


def _differentiable(forward: Callable[..., Any], backward: Callable[..., Any]) -> Attend:
    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *inputs: Tensor) -> Any:
            out, lse = forward(*inputs)
            ctx.save_for_backward(*inputs, out, lse)
            return out

        @staticmethod
        def backward(ctx: Any, d_out: Tensor) -> Any:
            return backward(d_out, *ctx.saved_tensors)

    attend: Attend = Function.apply
    return attend


def _sdpa(backend: SDPBackend, w: Workload, q: Tensor, *_: Tensor) -> Attend | None:
    """It is timed without the gradient of a relative bias; and cuDNN without that of any."""
    is_builtin = w.flash is not None and set(w.flash) <= {"causal"}
    takes_bias = backend != SDPBackend.FLASH_ATTENTION or not q.is_cuda
    if set(w.options) - {"dropout_p", "bias", "relative_bias"} or w.lists or w.length > _LONGEST:
        return None
    queries, bias = torch.arange(w.length, device=q.device), w.options.get("bias")
    if "relative_bias" in w.options:
        bias = dense_bias(w, queries).detach().to(q.dtype)  # type: ignore[union-attr]
    if not is_builtin:
        bias = q.new_zeros(()).where(w.rows(queries), -torch.inf)
    if bias is not None and (not takes_bias or (is_builtin and w.flash)):
        return None
    bias = bias.detach() if bias is not None and backend == SDPBackend.CUDNN_ATTENTION else bias
    told = w.options.get("dropout_p", 0), is_builtin and bool(w.flash)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(q, k, v, bias, *told, enable_gqa=w.kv_heads != w.heads)

    return attend


def _flash(module: str, w: Workload, *_: Tensor) -> Attend | None:
    takes = {"softcap", "fp8_probs"} if module == "flash_attn_interface" else {"softcap"}
    if w.flash is None or set(w.options) - takes or w.dim > 256:
        return None
    library, arguments = importlib.import_module(module), w.flash | w.options
    offsets, lengths, _unused = (arguments.pop(name, None) for name in ("offsets", "lengths", "fp8_probs"))
    if offsets is None and lengths is None:
        return _length_first(functools.partial(library.flash_attn_func, **arguments))
    if offsets is None:
        offsets = torch.arange(w.batch + 1, device="cuda", dtype=torch.int32) * w.length
        arguments |= {"seqused_q": lengths, "seqused_k": lengths}
    longest = int(offsets.diff().max())
    arguments |= {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets, "max_seqlen_q": longest, "max_seqlen_k": longest}

    def attend(*qkv: Tensor) -> Any:
        out = library.flash_attn_varlen_func(*(x.flatten(0, 1) for x in qkv), **arguments)
        return (out[0] if isinstance(out, tuple) else out).view(qkv[0].shape)

    return _length_first(attend)


def _flash_over_all(w: Workload, *_: Tensor) -> Attend | None:
    """Causal attention is another result, but what a sparse kernel must beat."""
    if not w.lists or w.is_latent or w.lists[1][0] > 1:
        return None
    return _length_first(functools.partial(importlib.import_module("flash_attn.cute").flash_attn_func, causal=True))


def _flex(backend: str, w: Workload, q: Tensor, *_: Tensor) -> Attend | None:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    slopes, bias = w.options.get("alibi_slopes"), w.options.get("bias")
    modify: Any = None
    if slopes is not None:
        modify = lambda score, b, h, i, j: score - slopes[h] * (i - j)  # noqa: E731
    elif bias is not None and bias.shape[2] == 1:
        modify = lambda score, b, h, i, j: score + bias[b, h, 0, j]  # noqa: E731
    elif w.options or w.lists or w.length > _LONGEST:
        return None
    torch.compiler.reset()
    blocks = None
    if w.flash != {}:
        seen = None if w.flash == {"causal": True} else w.rows(torch.arange(w.length, device=q.device))
        rule = (lambda b, h, i, j: j <= i) if seen is None else (lambda b, h, i, j: seen[b, 0, i, j])
        blocks = create_block_mask(rule, w.batch, None, w.length, w.length, str(q.device))
    told = {"enable_gqa": w.kv_heads != w.heads, "kernel_options": {"BACKEND": backend} if q.is_cuda else None}
    return functools.partial(torch.compile(flex_attention, dynamic=False), score_mod=modify, block_mask=blocks, **told)  # type: ignore[arg-type,return-value]


def _cudnn_flex(w: Workload, *qkv: Tensor) -> Attend | None:
    """It takes the ends of each row's runs of visible keys."""
    if w.flash in ({}, {"causal": True}) or w.lists or w.length > _LONGEST:
        return None
    library, parts = importlib.import_module("cudnn.flex_attention"), []
    for queries in torch.arange(w.length, device="cuda").split(4096):
        seen = w.rows(queries)[:, 0]
        edges = F.pad(seen, (1, 0), value=True) != F.pad(seen, (0, 1), value=False)
        places = torch.arange(w.length + 1, device="cuda", dtype=torch.int32).where(edges, w.length)
        parts.append(places.topk(int(edges.sum(-1).max()), largest=False).values)
    width = max(part.shape[-1] for part in parts) | 1
    ends = torch.cat([F.pad(part, (0, width - part.shape[-1]), value=w.length) for part in parts], 1)
    tensors = (x.transpose(1, 2) for x in qkv)
    made = library.create_mask_plan(ends.flatten(0, 1).T.contiguous()[None], *tensors, build_backward=True)
    return _length_first(functools.partial(library.flex_attn_func, mask_plan=made))


def _cudnn_blocks(w: Workload, *_: Tensor) -> Attend | None:
    told: dict[str, Any] = {"layout": "bshd"}
    if w.lists and w.lists[1] == (64, 64):
        index = w.lists[0].sort().values.contiguous()
        told |= {"sparse_block_size": 64, "block_sparse_num": index.shape[-1]}
    elif w.blocks:
        grid = w.blocks[0].int().expand(w.batch, w.heads, -1, -1)
        counts = grid.sum(-1, dtype=torch.int32)
        most = (int(counts.max()) + 1) // 2 * 2
        index = grid.argsort(dim=-1, descending=True, stable=True)[..., :most].int().contiguous()
        told |= {"sparse_block_size": w.blocks[1], "q2k_block_nums": counts}
    else:
        return None
    api = importlib.import_module("cudnn.block_sparse_attention.api")
    return _length_first(
        _differentiable(
            lambda *qkv: tuple(api.block_sparse_attention_forward(*qkv, index, **told))[:2],
            lambda *saved: tuple(api.block_sparse_attention_backward(*saved, index, **told))[:3],
        )
    )


def _cudnn_latent(w: Workload, *_: Tensor) -> Attend | None:
    if not w.lists or not w.is_latent:
        return None
    api, scale = importlib.import_module("cudnn.deepseek_sparse_attention"), w.dim**-0.5
    index, no_sink = w.lists[0][0, 0], torch.full((w.heads,), -1e4, device="cuda")
    counts = (index >= 0).sum(-1, dtype=torch.int32)

    def forward(q: Tensor, kv: Tensor) -> Any:
        results = api.sparse_attention_forward_wrapper(q, kv, index, topk_length=counts, softmax_scale=scale)
        return results["out"], results["lse"]

    def backward(d_out: Tensor, q: Tensor, kv: Tensor, out: Tensor, lse: Tensor) -> Any:
        results = api.sparse_attention_backward_wrapper(q, kv, out, d_out, lse, no_sink, index, scale, counts)
        return results["dq"], results["dkv"]

    attend = _differentiable(forward, backward)
    return _length_first(lambda q, k, v: attend(q.squeeze(0), k.squeeze(0, 2))[None])


def _block_lists(w: Workload) -> tuple[Tensor, Tensor, int] | None:
    """The lists of native sparse attention, their lengths, and the size of a block."""
    if not w.lists or w.lists[1] not in ((1, 64), (1, 128)) or w.heads != 16 * w.kv_heads:
        return None
    index = w.lists[0][0].transpose(0, 1).contiguous()
    return index, (index >= 0).sum(-1, dtype=torch.int32), w.lists[1][1]


def _cudnn_nsa(w: Workload, *_: Tensor) -> Attend | None:
    if not (lists := _block_lists(w)):
        return None
    select = importlib.import_module("cudnn.native_sparse_attention.selection.api").selection_attention_wrapper
    offsets = torch.tensor([0, w.length], dtype=torch.int32, device="cuda")
    rest = *lists[:2], offsets, offsets, lists[2], w.dim**-0.5
    told = {"max_s_q": w.length, "max_s_k": w.length, "is_causal": True}
    return _length_first(lambda *qkv: select(*(x.detach()[0] for x in qkv), *rest, **told)["o_tensor"][None])


def _fla(w: Workload, *_: Tensor) -> Attend | None:
    if not (lists := _block_lists(w)):
        return None
    function = importlib.import_module("fla.ops.nsa.parallel").ParallelNSAFunction
    return _length_first(lambda *qkv: function.apply(*qkv, lists[0][None], lists[1][None], lists[2], w.dim**-0.5, None))


def _flashmla_operators() -> Any:
    importlib.import_module("sgl_kernel.flashmla_ops")
    return torch.ops.sgl_kernel


def _flashmla(w: Workload, *_: Tensor) -> Attend | None:
    if not w.lists or not w.is_latent or w.heads % 64:
        return None
    index, attend = w.lists[0][0].transpose(0, 1).contiguous(), _flashmla_operators().sparse_prefill_fwd
    return _length_first(lambda q, k, v: attend(q.detach()[0], k.detach()[0], index, w.dim**-0.5, 512)[0][None])


def _flash3_step(b: Batch) -> Call | None:
    if b.step.fp8 or b.step.chosen or b.step.tree:
        return None
    attend, split = importlib.import_module("flash_attn_interface").flash_attn_with_kvcache, 512 * b.step.is_latent
    told = {"cache_seqlens": b.lengths, "page_table": b.table, "causal": True, "softmax_scale": b.step.dim**-0.5}
    return lambda: attend(b.q[..., split:], b.k[..., split:], b.v, qv=b.q[..., :split] if split else None, **told)


def _flash4_step(b: Batch) -> Call | None:
    if b.step.new_tokens <= 64:
        return None
    attend = importlib.import_module("flash_attn.cute").flash_attn_varlen_func
    return lambda: attend(b.q, b.k, b.v, seqused_k=b.lengths, page_table=b.table, causal=True)[0]


def _flashmla_step(b: Batch) -> Call | None:
    if not b.step.is_latent:
        return None
    s, ops = b.step, _flashmla_operators()
    rows, common = s.new_tokens * s.heads, (b.q, b.k, 512, b.lengths, b.table, s.dim**-0.5, True)
    if s.chosen:
        keys = b.lists.flatten(1).long()
        slots = (b.table.gather(1, keys // s.page_size) * s.page_size + keys % s.page_size).int().view(-1, 1, s.chosen)
        flat = b.q.flatten(0, 1), b.k.flatten(0, 1), slots, s.dim**-0.5, 512
        return lambda: ops.sparse_prefill_fwd(*flat)[0].unflatten(0, b.q.shape[:2])
    if s.fp8:
        schedule, one = ops.get_mla_decoding_metadata_dense_fp8(b.lengths, rows, 1), torch.ones(1, device="cuda")
        return lambda: ops.fwd_kvcache_mla_fp8(*common, *schedule, one, one)[0]
    schedule = ops.get_mla_decoding_metadata(b.lengths, rows, 1, None, False, None)
    return lambda: ops.fwd_kvcache_mla(*common, *schedule, False, None)[0]


class Peer(NamedTuple):
    module: str
    attend: Callable[..., Attend | None]
    step: Callable[[Batch], Call | None] = lambda _: None

    def is_installed(self) -> bool:
        package, _, inner = self.module.partition(".")
        return bool(importlib.util.find_spec(package) and (not inner or importlib.util.find_spec(self.module)))


PEERS = {
    "sdpa-flash": Peer("torch", functools.partial(_sdpa, SDPBackend.FLASH_ATTENTION)),
    "sdpa-cudnn": Peer("torch", functools.partial(_sdpa, SDPBackend.CUDNN_ATTENTION)),
    "sdpa-efficient": Peer("torch", functools.partial(_sdpa, SDPBackend.EFFICIENT_ATTENTION)),
    "flex": Peer("torch", functools.partial(_flex, "TRITON")),
    "flex-flash4": Peer("flash_attn.cute", functools.partial(_flex, "FLASH")),
    "flash3": Peer("flash_attn_interface", functools.partial(_flash, "flash_attn_interface"), _flash3_step),
    "flash4": Peer("flash_attn.cute", functools.partial(_flash, "flash_attn.cute"), _flash4_step),
    "flash4-dense": Peer("flash_attn.cute", _flash_over_all),
    "cudnn-flex": Peer("cudnn.flex_attention", _cudnn_flex),
    "cudnn-blocks": Peer("cudnn.block_sparse_attention", _cudnn_blocks),
    "cudnn-dsa": Peer("cudnn.deepseek_sparse_attention", _cudnn_latent),
    "cudnn-nsa": Peer("cudnn.native_sparse_attention", _cudnn_nsa),
    "fla": Peer("fla", _fla),
    "flashmla": Peer("sgl_kernel", _flashmla, _flashmla_step),
}
