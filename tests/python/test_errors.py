"""Each bad argument is named."""

import pickle

import pytest
import torch

import anymask
from anymask import masks

q, k, v = torch.zeros(2, 4, 10, 8), torch.zeros(2, 2, 12, 8), torch.zeros(2, 2, 12, 8)


def ints(*shape):
    return torch.zeros(shape, dtype=torch.int64)


def attend(mask=None, **changes):
    return anymask.attention(**{"q": q, "k": k, "v": v, "mask": mask} | changes)


CASES = [
    (TypeError, "q is a list", lambda: attend(q=[1.0])),
    (TypeError, "q has type float64", lambda: attend(q=q.double())),
    (TypeError, "v has type float16", lambda: attend(v=v.half())),
    (TypeError, "k is sparse", lambda: attend(k=k.to_sparse())),
    (ValueError, r"q has shape \[4, 10, 8\]", lambda: attend(q=q[0])),
    (ValueError, "k has batch size 1", lambda: attend(k=k[:1])),
    (ValueError, "k has 2 heads", lambda: attend(q=q[:, :3])),
    (ValueError, "k has head dim 4", lambda: attend(k=k[..., :4])),
    (ValueError, "v has shape", lambda: attend(v=v[:, :, 1:])),
    (ValueError, "v has head dim 513", lambda: attend(v=torch.zeros(2, 2, 12, 513))),
    (ValueError, "scale is nan", lambda: attend(scale=float("nan"))),
    (TypeError, "scale is 'big'", lambda: attend(scale="big")),
    (ValueError, "softcap is 0", lambda: attend(softcap=0)),
    (ValueError, "dropout_p is 1.5", lambda: attend(dropout_p=1.5)),
    (ValueError, "bias has shape", lambda: attend(bias=torch.zeros(10, 10))),
    (TypeError, "bias has type bool", lambda: attend(bias=torch.zeros(10, 12, dtype=torch.bool))),
    (ValueError, "alibi_slopes has shape", lambda: attend(alibi_slopes=torch.zeros(2))),
    (ValueError, "alibi_slopes requires", lambda: attend(alibi_slopes=torch.zeros(4, requires_grad=True))),
    (ValueError, "sinks has shape", lambda: attend(sinks=torch.zeros(2))),
    (ValueError, "q_scale", lambda: attend(q_scale=torch.ones(1))),
    (ValueError, "kv_lengths holds 13", lambda: attend(kv_lengths=torch.tensor([13, 1]))),
    (ValueError, "backend is 'fast'", lambda: attend(backend="fast")),
    (ValueError, "backend 'hopper' cannot run", lambda: attend(backend="hopper")),
    (ValueError, "out has shape", lambda: attend(out=torch.zeros(2, 4, 10, 9))),
    (ValueError, "out has strides", lambda: attend(out=torch.zeros(8).expand_as(q))),
    (ValueError, "out shares", lambda: attend(out=q)),
    (ValueError, "out cannot", lambda: attend(q=q.clone().requires_grad_(), out=q.clone())),
    (TypeError, "mask is a str", lambda: attend("causal")),
    (TypeError, "go in bias", lambda: attend(torch.zeros(2, 1, 10, 12))),
    (ValueError, r"masks.keys\(mask\)", lambda: attend(ints(2, 12))),
    (ValueError, "mask's visible has shape", lambda: attend(ints(2, 1, 9, 12))),
    (ValueError, "mask's visible has 3 heads", lambda: attend(ints(2, 3, 10, 12))),
    (ValueError, "mask's ids has batch size 3", lambda: attend(masks.documents(ints(3, 12)))),
    (ValueError, "mask's ids has shape", lambda: attend(masks.documents(ints(2, 10)))),
    (ValueError, "mask's grid has shape", lambda: attend(masks.blocks(ints(2, 2), 4))),
    (ValueError, "q_offsets falls", lambda: attend(masks.ragged(torch.tensor([0, 7, 3])))),
    (ValueError, "kept holds 5", lambda: attend(masks.causal().select(ints(10) + 5, 5, ints(12)))),
    (ValueError, r"shape \[3, 4\] has 12 tokens", lambda: attend(masks.neighborhood((3, 4), 1))),
    (TypeError, "f gave", lambda: attend(masks.from_function(lambda b, h, i, j: i / 2))),
    (ValueError, "plan for 10 queries and 10 keys", lambda: attend(anymask.plan(masks.causal(), q, q))),
    (ValueError, "kv_lengths cannot", lambda: attend(anymask.plan(None, q, k), kv_lengths=ints(2))),
    (TypeError, "in memory only", lambda: pickle.dumps(anymask.plan(None, q, k))),
    (ValueError, "size is 0", lambda: masks.sliding_window(0)),
    (TypeError, "size is 2.5", lambda: masks.chunked(2.5)),
    (ValueError, "left is -1", lambda: masks.window(-1, 0)),
    (ValueError, "align is 'left'", lambda: masks.causal("left")),
    (TypeError, "ids has type float32", lambda: masks.documents(torch.zeros(2, 12))),
    (ValueError, "each is keys", lambda: masks.ragged(ints(2), each=masks.keys(ints(1, 12)))),
    (ValueError, "radius is", lambda: masks.neighborhood((3, 4), (1, 1, 1))),
    (TypeError, "truth value", lambda: masks.causal() and masks.prefix(1)),
    (TypeError, "only with a mask", lambda: masks.causal() & ints(10, 12)),
    (ValueError, "lses has 1", lambda: anymask.merge([q, q], [q[..., 0]])),
    (ValueError, r"outs\[1\] has shape", lambda: anymask.merge([q, k], [q[..., 0], q[..., 0]])),
    (ValueError, "d_out has shape", lambda: anymask.attention_backward(k, q, k, v, q, q[..., 0])),
]


@pytest.mark.parametrize("error, words, call", CASES, ids=[case[1] for case in CASES])
def test_bad_arguments(error, words, call):
    with pytest.raises(error, match=words):
        call()


def test_float32_on_a_gpu_names_the_back_end_that_takes_it(cuda):
    with pytest.raises(TypeError, match="leave backend out, and 'generic' runs"):
        anymask.attention(q.to(cuda), k.to(cuda), v.to(cuda), backend="portable")
