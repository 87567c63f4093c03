"""`python two_ranks.py RANK FOLDER` is one of two processes. Each saves what it ends up with in the folder."""

import datetime
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method

import core
from core import nn as qnn
from core.quant import Int, IntBias, Learned, MinMax

WHOLE = StateDictOptions(full_state_dict=True)


def network():
    torch.manual_seed(0)
    handed_on = {"return_quant_tensor": True}
    return nn.Sequential(
        qnn.QuantIdentity(Int(8, symmetric=False, scale=MinMax()), **handed_on),
        qnn.QuantLinear(6, 5, weight_quant=Int(4, per_channel=True, scale=Learned()), bias_quant=IntBias()),
        qnn.QuantReLU(Int(4, scale=Learned(warmup=3))),
        nn.Sequential(qnn.QuantLinear(5, 4, weight_quant=Int(4)), qnn.QuantReLU(Int(4, scale=Learned(warmup=3)))),
        qnn.QuantLinear(4, 2),
    )


def batch(rank, step=0):
    """The second rank's values are four times as large."""
    return torch.randn(32, 6, generator=torch.Generator().manual_seed(10 * step + rank)) * 4**rank


def sharded(model):
    mesh = init_device_mesh("cpu", (2,))
    fully_shard(model[3], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def train(model, rank, steps):
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for step in range(steps):
        optimizer.zero_grad()
        model(batch(rank, step)).square().mean().backward()
        optimizer.step()
    return whole_state(model)


def whole_state(model):
    return {key: value.clone() for key, value in get_model_state_dict(model, options=WHOLE).items()}


def error_of(function, *args, **options):
    try:
        function(*args, **options)
    except core.CoreError as error:
        return str(error)


def run(rank):
    found, data = {}, [batch(rank)]
    for name, wrap in (("ddp", nn.parallel.DistributedDataParallel), ("fsdp", sharded)):
        model = wrap(network())
        found[name, "first step"] = train(model, rank, 1)
        found[name, "trained"] = train(model, rank, 5)
        core.calibrate(model, data, progress=False)
        found[name, "calibrated"] = whole_state(model)
        found[name, "optimize"] = error_of(core.ptq.optimize, model, data)
        set_model_state_dict(model, dict(found[name, "trained"]), options=WHOLE)
        found[name, "reloaded"] = whole_state(model)
        found[name, "output"] = model.eval()(batch(0)).detach()
    method = sharded(network())
    type(method).encode = lambda self, x: self[2](self[1](self[0](x)))
    register_fsdp_forward_method(method, "encode")
    method.encode(data[0]).sum().backward()
    found["method", "first step"] = whole_state(method)
    found["export"] = error_of(core.export, model, "standard")
    compiled = nn.parallel.DistributedDataParallel(torch.compile(network(), fullgraph=True, backend="aot_eager"))
    found["compiled", "trained"] = train(compiled, rank, 6)

    plain = network()
    core.calibrate(plain, data, progress=False)
    found["plain", "calibrated"] = whole_state(plain)
    found["nan"] = error_of(core.calibrate, plain, [data[0] * (torch.nan if rank else 2)], progress=False)
    found["plain", "after nan"] = whole_state(plain)
    if rank == 0:  # none of this may wait for the other rank
        core.calibrate(plain, data, progress=False, across_ranks=False)
        found["alone"] = whole_state(plain)
        network()(data[0]).sum().backward()
        core.graph.trace(network(), data[0])
    return found


if __name__ == "__main__":
    rank, folder = int(sys.argv[1]), Path(sys.argv[2])
    torch.set_num_threads(1)
    patience = datetime.timedelta(seconds=300)
    dist.init_process_group("gloo", f"file://{folder}/store", patience, world_size=2, rank=rank)
    torch.save(run(rank), folder / f"{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()
