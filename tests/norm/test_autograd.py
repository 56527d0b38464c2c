"""Through autograd: OpInfo's gradients, mixing with aten's kernels, and training."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import native_core
from native_core.kit.replaying import assert_same_bits, replays
from native_core.plugin import settings
from native_core.torch_private import testing

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("force")]


def taken_in(call, *args):
    """The result, and the ops that our kernels took."""
    results = []
    records = native_core.explain(lambda: results.append(call(*args)))
    return results[0], {record.op for record in records if record.kernel}


def two_derivatives(op, sample, dtype):
    def converted(value):
        is_float = torch.is_tensor(value) and value.is_floating_point()
        if is_float and not value.requires_grad:  # a running statistic, which the call may update
            return value.to(dtype, copy=True)
        return (
            leaves.setdefault(id(value), value.detach().to(dtype).requires_grad_())
            if is_float
            else value
        )

    leaves = {}
    args = [converted(value) for value in (sample.input, *sample.args)]
    y = op(*args, **{name: converted(value) for name, value in sample.kwargs.items()})
    direction = torch.arange(y.numel(), device=y.device).sin().view(y.shape).to(y.dtype)
    inputs = list(leaves.values())
    plain = torch.autograd.grad(y, inputs, direction, retain_graph=True)
    (first,) = torch.autograd.grad(y, args[0], direction, create_graph=True)
    second = torch.autograd.grad(first.square().sum(), inputs, materialize_grads=True)
    return [grad.float() for grad in (*plain, *second)]


@pytest.mark.parametrize(
    "name",
    [
        "softmax",
        "log_softmax",
        *(f"nn.functional.{n}_norm" for n in ("layer", "rms", "group", "batch", "instance")),
    ],
)
def test_opinfo_gradients_and_double_backward(name, monkeypatch):
    pytest.importorskip("expecttest")
    monkeypatch.setattr(settings, "check", True)
    info = next(info for info in testing.opinfos() if info.name == name)
    compared = 0
    for sample in info.sample_inputs("cuda", torch.float32, requires_grad=True):
        try:
            with native_core.disabled():
                exact = two_derivatives(info.op, sample, torch.float64)
                stock = two_derivatives(info.op, sample, torch.float32)
        except RuntimeError:  # as for a group norm with a bias and no weight
            continue
        grads, taken = taken_in(two_derivatives, info.op, sample, torch.float32)
        if any("backward" in op for op in taken):
            compared += 1
            for ours, theirs, truth in zip(grads, stock, exact, strict=True):
                slack = 8 * (theirs - truth).abs().max() + 1e-5 * (1 + truth.abs().max())
                assert (ours - truth).abs().max() <= slack
    assert compared >= 2


LAYERS = {
    "softmax": lambda: nn.Softmax(-1),
    "log_softmax": lambda: nn.LogSoftmax(1),
    "layer": lambda: nn.LayerNorm([16, 24]),
    "rms": lambda: nn.RMSNorm(24),
    "group": lambda: nn.GroupNorm(4, 32),
    "batch": lambda: nn.BatchNorm2d(32),
    "instance": lambda: nn.InstanceNorm2d(32),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", LAYERS)
def test_a_switch_may_move_between_forward_and_backward(name, dtype):
    layer = LAYERS[name]().to("cuda", dtype)
    x = torch.randn(8, 32, 16, 24, device="cuda", dtype=dtype, requires_grad=True)
    grad = torch.randn_like(x)

    def gradients(forward, backward):
        with forward():
            y = layer(x)
        with backward():
            return torch.autograd.grad(y, [x, *layer.parameters()], grad)

    stock = gradients(native_core.disabled, native_core.disabled)
    for switches in (nullcontext, native_core.disabled), (native_core.disabled, nullcontext):
        grads, (op,) = taken_in(gradients, *switches)
        assert ("backward" in op) == (switches[1] is nullcontext)
        for ours, theirs in zip(grads, stock, strict=True):
            assert (ours - theirs).abs().max() <= 8 * torch.finfo(dtype).eps * theirs.abs().max()


@pytest.mark.parametrize("name", LAYERS)
def test_the_gradient_of_a_sum_has_no_strides(name, monkeypatch):
    layer, x = LAYERS[name]().cuda(), torch.randn(8, 32, 16, 24, device="cuda", requires_grad=True)

    def gradients():
        return torch.autograd.grad(layer(x).sum(), [x, *layer.parameters()])

    with monkeypatch.context() as patch:
        patch.setattr(settings, "check", True)
        checked, taken = taken_in(gradients)
    assert any("backward" in op for op in taken)
    gradients()
    before = replays()
    assert_same_bits(gradients(), checked)
    assert replays() >= before + 2


@pytest.mark.usefixtures("deterministic")
def test_cross_entropy_under_autocast_and_determinism(monkeypatch):
    monkeypatch.setattr(settings, "check", True)
    logits = torch.randn(64, 50257, device="cuda", dtype=torch.half, requires_grad=True)
    labels = torch.randint(50257, [64], device="cuda")
    with torch.autocast("cuda"):
        _, taken = taken_in(lambda: F.cross_entropy(logits, labels).backward())
    assert "_log_softmax" in taken and any(op.endswith("logit_gradient") for op in taken)


def test_an_exported_program_runs_our_kernels():
    layers = (make() for name, make in LAYERS.items() if name not in ("batch", "instance"))
    model = nn.Sequential(*layers).cuda().requires_grad_(False)
    x = torch.randn(8, 32, 16, 24, device="cuda")
    expected, taken = taken_in(model, x)
    program = torch.export.export(model, (x,)).run_decompositions(native_core.native_decomp_table())
    result, exported = taken_in(program.module(), x)
    assert exported >= taken - {"_fused_rms_norm"} and len(taken) == 5
    torch.testing.assert_close(result, expected)


class Transformer(nn.Module):
    """It learns to give each token's predecessor, which takes attention."""

    def __init__(self, width=64, tokens=101, length=24):
        super().__init__()
        self.embed, self.places = nn.Embedding(tokens, width), nn.Embedding(length, width)
        self.norms = nn.ModuleList([nn.LayerNorm(width), nn.RMSNorm(width), nn.LayerNorm(width)])
        self.qkv, self.head = nn.Linear(width, 3 * width), nn.Linear(width, tokens)
        self.mlp = nn.Sequential(nn.Linear(width, 128), nn.GELU(), nn.Linear(128, width))

    def forward(self):
        ids = torch.randint(self.head.out_features, (64, len(self.places.weight)), device="cuda")
        x = self.embed(ids) + self.places.weight
        q, k, v = self.qkv(self.norms[0](x)).chunk(3, -1)
        x = x + (q @ k.mT / 8).softmax(-1) @ v
        logits = self.head(self.norms[2](x + self.mlp(self.norms[1](x))))
        return F.cross_entropy(logits.flatten(0, 1), ids.roll(1, 1).flatten())


class UNet(nn.Module):
    """It learns the noise that was added to a smooth image."""

    def __init__(self):
        super().__init__()

        def stage(inputs, outputs):
            convolution = nn.Conv2d(inputs, outputs, 3, padding=1)
            return nn.Sequential(convolution, nn.GroupNorm(4, outputs), nn.SiLU())

        self.down, self.middle, self.up = stage(1, 16), stage(16, 32), stage(48, 16)
        self.head = nn.Conv2d(16, 1, 1)

    def forward(self):
        enlarge = partial(F.interpolate, size=32)
        image = enlarge(torch.randn(16, 1, 4, 4, device="cuda"), mode="bilinear")
        noise = torch.randn_like(image)
        skip = self.down(image + noise / 2)
        deep = enlarge(self.middle(F.avg_pool2d(skip, 2)))
        return F.mse_loss(self.head(self.up(torch.cat([skip, deep], 1))), noise)


def train(kind, seed):
    """The first loss, and the mean of the last 20 of 200."""
    torch.manual_seed(seed)
    model, losses = kind().cuda(), []
    optimiser = torch.optim.AdamW(model.parameters(), 3e-3, fused=True)
    for _ in range(200):
        optimiser.zero_grad()
        losses.append(model())
        losses[-1].backward()
        optimiser.step()
    return losses[0].item(), sum(loss.item() for loss in losses[-20:]) / 20


@pytest.mark.parametrize("kind, calls", [(Transformer, 10), (UNet, 6)])
def test_training_ends_at_stocks_loss(kind, calls):
    with native_core.disabled():
        stock = [train(kind, seed)[1] for seed in range(3)]
    before = replays()
    first, last = train(kind, 0)
    print(f"{kind.__name__}: {first} to {last}; stock, by seed: {stock}")
    assert replays() - before >= 199 * calls
    assert last < first / 2 and abs(last - stock[0]) < max(stock) - min(stock)


class Residual(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.body = nn.Sequential(
            *self.stage(channels, channels), nn.ReLU(), *self.stage(channels, channels)
        )

    @staticmethod
    def stage(inputs, outputs, stride=1):
        return nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)

    def forward(self, x):
        return (x + self.body(x)).relu()


def train_resnet(seed, layout):
    """It learns which of ten small textures lies under heavy noise. Gives the mean loss of the last
    50 of 200 steps, and the accuracy on new images with the running statistics."""
    torch.manual_seed(1000)
    textures = torch.randn(10, 3, 3, 3, device="cuda").repeat(1, 1, 10, 10)
    torch.manual_seed(seed)

    def batch(size):
        labels = torch.randint(10, (size,), device="cuda")
        images = 0.08 * textures[labels] + torch.randn(size, 3, 30, 30, device="cuda")
        return images.to(memory_format=layout), labels

    stem, middle = (Residual.stage(*sizes) for sizes in ((3, 16), (16, 32, 3)))
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10)
    model = nn.Sequential(*stem, nn.ReLU(), Residual(16), *middle, nn.ReLU(), Residual(32), *head)
    model, losses = model.to("cuda", memory_format=layout), []
    optimiser = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, 200)
    for images, labels in map(batch, [128] * 200):
        optimiser.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            losses.append(F.cross_entropy(model(images), labels))
        losses[-1].backward()
        optimiser.step()
        schedule.step()
    images, labels = batch(4096)
    with torch.no_grad():
        accuracy = (model.eval()(images).argmax(1) == labels).float().mean()
    return torch.stack(losses[-50:]).mean().item(), accuracy.item()


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_a_resnet_reaches_stocks_loss_and_accuracy(layout):
    with native_core.disabled():
        stock = torch.tensor([train_resnet(seed, layout) for seed in range(5)])
    before = replays()
    ours = torch.tensor([train_resnet(seed, layout) for seed in range(5)])
    print(f"loss and accuracy by seed: {ours.tolist()}; stock: {stock.tolist()}")
    assert replays() - before > 5 * 199 * 12  # six batch norms, forward and backward
    assert ((stock.amin(0) <= ours.mean(0)) & (ours.mean(0) <= stock.amax(0))).all()
    assert ours[:, 1].min() > 0.5
