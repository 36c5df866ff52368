import pytest
import torch

import anymask
from anymask import masks
from anymask._ops.options import Options


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def assert_same(compiled, eager, inputs, *rest):
    both = []
    for function in (compiled, eager):
        out = function(*inputs, *rest)
        both.append([out, *torch.autograd.grad(out.float().square().sum(), inputs)])
    torch.testing.assert_close(*both, atol=5e-3, rtol=1e-2)


def documents(t, length, size):
    return torch.arange(length, device=t.device)[None] // size


@pytest.mark.parametrize("given", ["ids", "mask", "plan"])
def test_new_contents_need_no_recompile(one, given):
    def layers(q, k, v, mask):
        if given == "ids":
            mask = anymask.plan(masks.causal() & (masks.documents(mask) | masks.prefix(3)), q, k)
        return one.attention(one.attention(q, k, v, mask), k, v, mask, softcap=5.0)

    compiled = torch.compile(layers, fullgraph=True, backend="aot_eager")
    qkv = [x.requires_grad_() for x in one.qkv()]
    for n, size in enumerate((50, 7, 130)):
        mask = ids = documents(one, 200, size)
        if given != "ids":
            mask = masks.causal() & masks.documents(ids)
        with torch._dynamo.config.patch(error_on_recompile=n > 0):
            assert_same(compiled, layers, qkv, anymask.plan(mask, *qkv[:2]) if given == "plan" else mask)


def test_dynamic_lengths(one):
    def layer(q, k, v, ids):
        local = one.attention(q, k, v, masks.sliding_window(30))
        return local + one.attention(q, k, v, masks.causal() & masks.documents(ids))

    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for n, length in enumerate((100, 170, 300)):
        with torch._dynamo.config.patch(error_on_recompile=n > 0):
            assert_same(
                compiled, layer, [x.requires_grad_() for x in one.qkv(q_len=length)], documents(one, length, 40)
            )


def test_every_kind_of_argument_under_inductor(one):
    def layer(q, k, v, bias, sinks, kept, visible):
        near = masks.neighborhood((20, 20), 3).select(kept, 400) | masks.from_function(
            lambda b, h, i, j: i % 9 == j % 9
        )
        first = one.attention(q, k, v, near, bias=bias, sinks=sinks, return_lse=True)
        second = one.attention(q, k, v, visible, return_lse=True)
        return anymask.merge([first[0], second[0]], [first[1], second[1]])[0]

    inputs = [x.requires_grad_() for x in (*one.qkv(), one.randn(200, 200), one.randn(4).float())]
    rest = torch.randint(400, (2, 200), device=one.device), torch.rand(2, 1, 200, 200, device=one.device) < 0.5
    assert_same(torch.compile(layer, fullgraph=True), layer, inputs, *rest)


def test_operators_pass_opcheck(one):
    q, k, v, bias, sinks = (x.requires_grad_() for x in (*one.qkv(1, 2, 70, value_dim=32), one.randn(70), one.randn(2)))
    ids = documents(one, 70, 20)
    plan = anymask.plan(masks.documents(ids), q, k)
    first = Options(bias=bias, sinks=sinks, deterministic=True, backend=one.backend)
    later = first._replace(relative_bias=one.randn(9).requires_grad_(), return_max_score=True)
    for twin, options in ("", first), ("_extended", later):
        forward, backward = (getattr(torch.ops.anymask, name + twin) for name in ("attention", "attention_backward"))
        call = q, k, v, plan._storage, plan._expression, plan._integers, *options.operands()
        torch.library.opcheck(forward, call)
        out, lse = (x.detach() for x in forward(*call)[:2])
        plain = [x.detach() if torch.is_tensor(x) else x for x in call]
        torch.library.opcheck(backward, (out, None, out, lse, [True, True, False, bool(twin)], *plain))
    parts = [[x.clone().requires_grad_() for _ in range(2)] for x in (out, lse)]
    torch.library.opcheck(torch.ops.anymask.merge, parts)
    # Two plans of one mask mean the same, but their unused bytes differ, so they cannot be compared.
    checks = "test_schema", "test_autograd_registration", "test_faketensor"
    torch.library.opcheck(
        torch.ops.anymask.plan, (plain[0], plan._expression, plan._integers, [ids]), test_utils=checks
    )
