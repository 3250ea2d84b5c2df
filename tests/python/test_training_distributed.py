"""Two CPU processes over gloo on the loopback interface, against one process."""

import copy
import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_module
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from gemm8.training import convert
from support.training import RECIPES, relative_error, step

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not dist.is_gloo_available(), reason="needs gloo")]

RANKS, TOKENS, WIDTH = 2, 128, 72  # tokens on each rank
STEPS = 2  # The second has delayed scales.
SAME_OPERANDS, OTHER_SCALES = 1e-5, 0.1


def problem(recipe, hidden=256):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(WIDTH, hidden), nn.Tanh(), nn.Linear(hidden, WIDTH))
    x, grad = torch.randn(2, RANKS * TOKENS, WIDTH)
    return convert(model, recipe), x.requires_grad_(), grad


def last_step(model, x, grad, forward=None):
    results = [step(model, x, grad, forward) for _ in range(STEPS)][-1]
    # A clone waits for a collective that is still running.
    return {name: (each.full_tensor() if isinstance(each, DTensor) else each).clone() for name, each in results.items()}


def own(*tensors):
    return [tensor.chunk(RANKS)[dist.get_rank()] for tensor in tensors]


def gathered(results):
    """The results for all tokens, from each rank's for its own."""
    for name in "out", "x":
        parts = [torch.empty_like(results[name]) for _ in range(RANKS)]
        dist.all_gather(parts, results[name])
        results[name] = torch.cat(parts)
    return results


def ddp(recipe, mesh):
    model, *batch = problem(recipe)
    return gathered(last_step(model, *own(*batch), nn.parallel.DistributedDataParallel(model, broadcast_buffers=False)))


def ddp_with_shared_buffers(recipe, mesh):
    model, *batch = problem(recipe)
    return gathered(last_step(model, *own(*batch), nn.parallel.DistributedDataParallel(model)))


def fsdp(recipe, mesh):
    model, *batch = problem(recipe)
    for module in model[0], model[2], model:
        fully_shard(module, mesh=mesh)
    return gathered(last_step(model, *own(*batch)))


def column_and_row(recipe, mesh, compiled=False):
    model, *batch = problem(recipe)
    parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    return last_step(model, *batch, torch.compile(model, fullgraph=True, backend="aot_eager") if compiled else None)


def uneven_shards(recipe, mesh):
    model, *batch = problem(recipe, hidden=131)
    parallelize_module(model, mesh, {"0": ColwiseParallel(use_local_output=False), "2": RowwiseParallel()})
    return last_step(model, *batch)


def reloaded(recipe, mesh):
    """Steps on other data, then a checkpoint with no delayed state, then one with it."""
    model, x, grad = problem(recipe)
    parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    step(model, 9 * x, grad)
    model.load_state_dict(dict(model.named_parameters()))
    model.load_state_dict(model.state_dict())
    return last_step(model, x, grad)


def sequence_parallel(recipe, mesh):
    model, *batch = problem(recipe)
    plan = {"0": ColwiseParallel(input_layouts=Shard(0)), "2": RowwiseParallel(output_layouts=Shard(0))}
    return gathered(last_step(parallelize_module(model, mesh, plan), *own(*batch)))


def replicated_weights(recipe, mesh):
    model, *batch = problem(recipe)
    distribute_module(model, mesh)
    return gathered(last_step(model, *own(*batch), lambda x: model(DTensor.from_local(x, mesh, [Shard(0)])).to_local()))


DATA_PARALLEL = (ddp, ddp_with_shared_buffers, fsdp, replicated_weights)
WAYS = (*DATA_PARALLEL, column_and_row, uneven_shards, reloaded, sequence_parallel)


def run_rank(rank, folder):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="")
    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / "store"), RANKS)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS, timeout=timedelta(minutes=5))
    mesh = init_device_mesh("cpu", (RANKS,))
    results = {(way.__name__, recipe): way(recipe, mesh) for way in WAYS for recipe in RECIPES}
    for recipe in "row", "delayed":
        results["compiled", recipe] = column_and_row(recipe, mesh, compiled=True)
    torch.save(results, folder / f"{rank}.pt")
    dist.destroy_process_group()


def one_process(recipe, hidden=256):
    return last_step(*problem(recipe, hidden))


def one_process_in_parts(recipe, reduce):
    """Each rank's tokens in turn, so that each scale covers what it covers on a rank."""
    model, x, grad = problem(recipe)
    parts = [last_step(copy.deepcopy(model), *batch) for batch in zip(x.chunk(RANKS), grad.chunk(RANKS), strict=True)]
    stacks = {name: torch.stack([part[name] for part in parts]) for name in parts[0]}
    return {name: each.flatten(0, 1) if name in ("out", "x") else reduce(each, 0) for name, each in stacks.items()}


def test_two_processes_match_one(tmp_path):
    """One test, since starting the processes takes most of the time."""
    torch.multiprocessing.spawn(run_rank, (tmp_path,), RANKS)
    for rank in range(RANKS):
        results = torch.load(tmp_path / f"{rank}.pt")
        wanted = {("compiled", recipe): (results["column_and_row", recipe], 0) for recipe in ("row", "delayed")}
        for recipe in RECIPES:
            # Shards of whole blocks change no block's scale. Other scales cover a shard in place of the tensor.
            whole = one_process(recipe), SAME_OPERANDS if recipe == "block" else OTHER_SCALES
            mean = one_process_in_parts(recipe, torch.mean)
            wanted |= {
                ("ddp", recipe): (mean, SAME_OPERANDS),
                ("ddp_with_shared_buffers", recipe): (mean, OTHER_SCALES if recipe == "delayed" else SAME_OPERANDS),
                ("fsdp", recipe): (mean, SAME_OPERANDS),
                ("column_and_row", recipe): whole,
                ("sequence_parallel", recipe): whole,
                ("reloaded", recipe): (results["column_and_row", recipe], 0),
                ("uneven_shards", recipe): (one_process(recipe, hidden=131), OTHER_SCALES),
                ("replicated_weights", recipe): (one_process_in_parts(recipe, torch.sum), SAME_OPERANDS),
            }
        assert results.keys() == wanted.keys()
        errors = {
            (*case, name): (relative_error(results[case][name], tensor), limit)
            for case, (tensors, limit) in wanted.items()
            for name, tensor in tensors.items()
        }
        assert not {case: error for case, (error, limit) in errors.items() if not error <= limit}
