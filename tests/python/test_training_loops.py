"""Converted models in the loops that people write, and the state that delayed scaling carries through them."""

import copy
import io
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.checkpoint import checkpoint

import gemm8
from gemm8.training import Linear, convert
from support import streams
from support.compare import assert_equals, assert_same_bits
from support.formats import BF16, E4M3, E5M2, FP16, FP32
from support.tensors import normal
from support.training import assert_same_tensors, every_recipe, step

WIDTH = 72


def mlp(recipe, device):
    return convert(nn.Sequential(nn.Linear(WIDTH, 136), nn.ReLU(), nn.Linear(136, WIDTH)).to(device), recipe)


def batches(device, tokens=(39, 39), width=WIDTH):
    """Each is larger than the last, so that a stale scale shows."""
    pairs = [normal((2, count, width), FP32, device, 1 + index) for index, count in enumerate(tokens)]
    return [(x.clone().requires_grad_(), grad.clone()) for x, grad in pairs]


def assert_same_steps(model, data, wrap, plainly=lambda model: model):
    """Running the model through `wrap` changes no output, gradient or state."""
    twin = copy.deepcopy(model)
    forward = wrap(twin)
    for x, grad in data:
        assert_same_tensors(step(twin, x, grad, forward), step(model, x, grad, plainly(model)))
        assert_same_tensors(twin.state_dict(), model.state_dict())


def train(model, optimizer, data):
    for x, grad in data:
        step(model, x, grad)
        optimizer.step()


@every_recipe
@pytest.mark.parametrize("reentrant", [False, True], ids=["", "reentrant"])
def test_activation_checkpointing(device, recipe, reentrant):
    def checkpointed(model):
        return lambda x: checkpoint(model, x, use_reentrant=reentrant)

    assert_same_steps(Linear(768, 768, device=device, recipe=recipe), batches(device, width=768), checkpointed)
    assert_same_steps(mlp(recipe, device), batches(device), checkpointed)


@every_recipe
def test_gradient_accumulation(device, recipe):
    model = mlp(recipe, device)
    twin, data = copy.deepcopy(model), batches(device, (39, 130))
    first, second = (step(twin, *batch) for batch in data)
    for x, grad in data:
        model(x).backward(grad)
    for name, parameter in model.named_parameters():
        assert_same_bits(parameter.grad, first[name] + second[name])


@every_recipe
def test_a_loss_scaler_skips_the_steps_that_overflow(device, recipe):
    model = mlp(recipe, device)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scaler = torch.amp.GradScaler(device.type, init_scale=2.0**40, backoff_factor=2.0**-30)
    x, moved = normal((39, WIDTH), FP32, device), []
    for _ in range(2):
        before = model[0].weight.clone()
        with torch.autocast(device.type, FP16):
            loss = model(x).float().square().mean()
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        moved.append(not torch.equal(model[0].weight, before))
    assert moved == [False, True]


@every_recipe
def test_whole_steps_in_a_cuda_graph(device, recipe):
    """A capture fails if anything reads a device value on the host."""
    model, data = mlp(recipe, device), batches(device, (39, 39, 39))
    twin = copy.deepcopy(model)
    x, grad = (tensor.detach().clone() for tensor in data[0])
    step(copy.deepcopy(model), *data[0])  # starts autograd's thread
    replay = streams.captured(lambda: step(twin, x.detach().requires_grad_(), grad), device)
    for batch in data:
        x.copy_(batch[0].detach())
        grad.copy_(batch[1])
        assert_same_tensors(replay(), step(model, *batch))
        assert_same_tensors(twin.state_dict(), model.state_dict())


@pytest.mark.slow
class TestCompile:
    @pytest.fixture(autouse=True)
    def _fresh_compiler(self):
        torch.compiler.reset()
        with torch._dynamo.config.patch(error_on_recompile=True):
            yield

    @every_recipe
    def test_one_graph_serves_many_token_counts(self, device, recipe):
        """PyTorch asks whether padded rows are contiguous, so multiples of 128 get a graph of their own."""

        def compiled(model):
            return torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")

        assert_same_steps(mlp(recipe, device), batches(device, (150, 129, 700)), compiled)

    def test_delayed_scaling_under_autocast_and_checkpointing(self, device):
        def run(model, x):
            with torch.autocast(device.type, BF16):
                return checkpoint(model, x, use_reentrant=False).float()

        def compiled(model):
            return torch.compile(lambda x: run(model, x), fullgraph=True, backend="aot_eager")

        assert_same_steps(mlp("delayed", device), batches(device), compiled, lambda model: lambda x: run(model, x))

    def test_two_forward_passes_before_one_backward(self, device):
        def twice(layer):
            return lambda x: layer(layer(x).relu())

        def compiled(layer):
            graph = torch.compile(layer, fullgraph=True, backend="aot_eager")
            return twice(graph)

        assert_same_steps(Linear(WIDTH, WIDTH, device=device, recipe="delayed"), batches(device), compiled, twice)

    @pytest.mark.parametrize("recipe", ["block", "delayed"])
    def test_inductor(self, device, recipe):
        def compiled(layer):
            graph = torch.compile(layer, fullgraph=True, mode="reduce-overhead" if device.type == "cuda" else None)
            return lambda x: graph(x).clone()

        assert_same_steps(Linear(WIDTH, WIDTH, device=device, recipe=recipe), batches(device, (39,) * 4), compiled)


class TestDelayed:
    @pytest.fixture
    def layer(self, device):
        layer = Linear(16, 16, device=device, recipe="delayed")
        nn.init.constant_(layer.weight, 0.25)
        return layer

    @staticmethod
    def step_with(layer, x, grad):
        step(layer, *(torch.full((4, 16), value, device=layer.weight.device) for value in (x, grad)))

    @staticmethod
    def assert_scales(layer, amaxes, gradient_dtype=E5M2):
        largest = torch.tensor([448, 448, torch.finfo(gradient_dtype).max])
        assert_equals(layer.delayed_scales.cpu() * largest / torch.tensor(amaxes), 1, 2**-22)

    @pytest.mark.parametrize("gradient_dtype", [E4M3, E5M2])
    def test_a_scale_fits_the_largest_of_1024_steps(self, layer, gradient_dtype):
        convert(layer, "delayed", gradient_dtype=gradient_dtype)
        self.step_with(layer, -7.0, 3.0)
        self.step_with(layer, 2.0, 5.0)
        assert_equals(layer.delayed_history[:, :3], [[2, 7, 0], [0.25, 0.25, 0], [5, 3, 0]])
        self.assert_scales(layer, [7, 0.25, 5], gradient_dtype)
        layer.delayed_history.copy_(layer.delayed_history.roll(1021, 1))
        self.step_with(layer, 1.0, 1.0)
        self.assert_scales(layer, [7, 0.25, 5], gradient_dtype)
        self.step_with(layer, 1.0, 1.0)
        self.assert_scales(layer, [2, 0.25, 5], gradient_dtype)

    @pytest.mark.parametrize("value", [0.0, float("nan"), float("inf")])
    def test_with_nothing_to_measure_the_scale_stays(self, layer, value):
        layer.delayed_scales.fill_(3)
        self.step_with(layer, value, value)
        assert_equals(layer.delayed_scales[::2], 3)

    @pytest.mark.parametrize("gradient_dtype", [E4M3, E5M2])
    def test_the_first_step_measures_its_scales(self, device, gradient_dtype):
        layer = Linear(300, 200, device=device, recipe="delayed", gradient_dtype=gradient_dtype)
        measuring = convert(copy.deepcopy(layer), "tensor", gradient_dtype=gradient_dtype)
        x, grad = normal((260, 300), FP32, device, 1e4).requires_grad_(), normal((260, 200), FP32, device, 1e-9)
        results = step(layer, x, grad)
        assert results["weight"].count_nonzero() > 0.999 * results["weight"].numel()  # A sum may cancel exactly.
        assert_same_tensors(results, step(measuring, x, grad))

    def test_each_history_is_measured_until_it_has_an_entry(self, layer):
        self.step_with(layer, 1.0, 0.0)
        self.step_with(layer, 4.0, 5e-6)
        # The input saturates at its remembered 1. The gradient has nothing to remember yet.
        assert_equals(layer.weight.grad / (4 * 5e-6), 1, 1e-3)

    def test_evaluation_leaves_no_trace(self, layer, device):
        before, x = copy.deepcopy(layer.state_dict()), normal((4, 16), FP32, device)
        with torch.inference_mode():
            out = layer(x)
        assert_same_bits(layer(x).detach(), out)
        assert_same_tensors(layer.state_dict(), before)

    def test_a_small_scale_survives_a_change_of_type(self, layer):
        layer.delayed_scales.fill_(1e-8)
        before = layer.delayed_scales.clone()
        assert_same_bits(nn.Sequential(layer).half()[0].delayed_scales, before)
        assert_same_bits(layer.to("cpu", BF16).delayed_scales, before.cpu())

    def test_a_layer_made_on_the_meta_device_starts_afresh(self, device):
        layer = Linear(16, 16, device="meta", recipe="delayed")
        assert layer(torch.empty(4, 16, device="meta")).shape == (4, 16)
        fresh = Linear(16, 16, device=device, recipe="delayed")
        assert_same_tensors(dict(layer.to_empty(device=device).named_buffers()), dict(fresh.named_buffers()))

    def test_a_resumed_run_continues_bit_for_bit(self, device):
        model, resumed = mlp("delayed", device), mlp("delayed", device)
        optimizer, resumed_optimizer = (torch.optim.AdamW(each.parameters()) for each in (model, resumed))
        data, file = batches(device, (39,) * 4)[::-1], io.BytesIO()
        train(model, optimizer, data[:2])
        torch.save([model.state_dict(), optimizer.state_dict()], file)
        file.seek(0)
        for each, state in zip((resumed, resumed_optimizer), torch.load(file), strict=True):
            each.load_state_dict(state)
        train(model, optimizer, data[2:])
        train(resumed, resumed_optimizer, data[2:])
        assert_same_tensors(resumed.state_dict(), model.state_dict())

    def test_the_first_version_of_the_state_loads(self, layer):
        """The file is this layer's state after one step with 7 and 3."""
        layer.load_state_dict(load_file(Path(__file__).parent / "fixtures/delayed-v1.safetensors"))
        self.assert_scales(layer, [7, 0.25, 3])
        self.step_with(layer, 2.0, 5.0)
        self.assert_scales(layer, [7, 0.25, 5])

    def test_a_later_version_is_refused(self, layer):
        with pytest.raises(gemm8.Error, match="delayed_version is 2, but this release reads version 1"):
            layer.load_state_dict(layer.state_dict() | {"delayed_version": torch.tensor(2)})

    def test_a_checkpoint_with_no_state_starts_a_new_history(self, layer):
        self.step_with(layer, 7.0, 3.0)
        layer.load_state_dict(nn.Linear(16, 16).state_dict())
        assert_equals(layer.delayed_scales, 1)
        assert_equals(layer.delayed_history, 0)

    def test_a_checkpoint_with_part_of_the_state_is_refused(self, layer):
        state = layer.state_dict()
        del state["delayed_history"]
        with pytest.raises(RuntimeError, match=r"Missing key.*delayed_history"):
            layer.load_state_dict(state)
