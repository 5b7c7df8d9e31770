"""Causal attention over one long, sharded sequence: torchrun --nproc-per-node 4 examples/sequence_parallel.py

Each process takes a GPU if there are any, and else they run on the CPU.
"""

import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import attnkit
from attnkit import distributed


def main() -> None:
    on_gpus = torch.cuda.is_available()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpus else torch.device("cpu")
    torch.get_device_module(device).set_device(device)
    dist.init_process_group("nccl" if on_gpus else "gloo")
    ranks = dist.get_world_size()
    lanes = 2 if ranks % 2 == 0 else 1
    mesh = init_device_mesh(device.type, (ranks // lanes, lanes), mesh_dim_names=("ring", "ulysses"))

    # A model would make only its own shard. Here all ranks make the whole, to check the result.
    torch.manual_seed(0)
    tokens, dtype = (65537, torch.bfloat16) if on_gpus else (2049, torch.float32)
    q, k, v = (torch.randn(1, tokens, heads, 64).to(device, dtype) for heads in (6, 2, 2))
    options = {"causal": True, "variant": attnkit.variants.alibi(attnkit.variants.alibi_slopes(6, device))}
    whole = attnkit.attention(q, k, v, **options).float()

    own = [distributed.shard(x, layout="zigzag") for x in (q, k, v)]
    results = {
        "ring": distributed.ring_attention(*own, layout="zigzag", **options),
        "ulysses": distributed.ulysses_attention(*own, layout="zigzag", **options),
        "mesh": distributed.mesh_attention(*own, mesh, layout="zigzag", **options),
    }
    for name, out in results.items():
        difference = (distributed.gather(out, layout="zigzag") - whole).norm() / whole.norm()
        if dist.get_rank() == 0:
            print(f"{name} on {ranks} ranks differs from one device by {difference:.1e}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
