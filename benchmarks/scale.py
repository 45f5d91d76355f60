"""What a rank handles of a checkpoint's metadata, and stage 3's collectives, for Llama 3 70B on planned ranks."""

from __future__ import annotations

import argparse
import json
import pickle
from collections.abc import Mapping

import torch
from compile_time import CONFIGS

from meshpass import auto
from meshpass.layout import DistAttr, ProcessMesh, Shape, local_shape
from meshpass.plugin import load_job
from meshpass.state.checkpoint.part import Held, Part, index_of

_HEADER_BYTES_A_PIECE = 170
"""Beside the key, which stands twice in a file's header: a checksum, the dtype, the shape and two offsets."""


def metadata_bytes(weights: Mapping[str, tuple[Shape, DistAttr]], ranks: int) -> int:
    """The most that a rank handles under AdamW: all ranks' reports, the manifest's index, and its file's header."""
    reports, header = [], 0
    for rank in range(ranks):
        helds, shards = [], dict[tuple[Shape, DistAttr], torch.Tensor]()
        for turn, (name, (shape, dist)) in enumerate(weights.items()):
            if rank not in dist.mesh:
                continue
            if (shape, dist) not in shards:
                shards[shape, dist] = torch.empty(local_shape(shape, dist, rank), device="meta")
            for address in (("model", name), ("optimizer", name, "exp_avg"), ("optimizer", name, "exp_avg_sq")):
                helds.append(Held(address, shards[shape, dist], shape, dist, turn))
            if rank == dist.mesh.ranks[0]:
                helds.append(
                    Held(("optimizer", name, "step"), torch.zeros(()), (), DistAttr(ProcessMesh([rank])), turn)
                )
        part = Part(rank, helds)
        reports.append(part.report)
        header = max(header, sum(2 * len(key) + _HEADER_BYTES_A_PIECE for key in part.pieces))
    tree, tilings = index_of(reports)
    index = json.dumps([tree, [tiling.model_dump(mode="json") for tiling in tilings]])
    return sum(len(pickle.dumps(report)) for report in reports) + len(index) + header


def main() -> None:
    """Print a line for each number of ranks."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[8, 64, 1024])
    for ranks in parser.parse_args().ranks:
        job = load_job(str(CONFIGS / "llama-3-70b.json"), weights=False, batch_size=ranks, sequence_length=8192)
        strategy = {"mesh": {"dp": ranks}, "sharding": {"stage": 3}, "amp": {"dtype": "bfloat16", "level": "o2"}}
        plan = auto.Engine(job.model, job.loss, job.optimizer, strategy=strategy).plan(job.batch, cluster="h100")
        (update,) = plan.global_program.find("update")
        weights = {
            name: (one.shape, one.layout) for name, one in zip(update["names"], update["parameters"], strict=True)
        }
        gathers, scatters = (len(plan.program(0).find(kind)) for kind in ("all_gather", "reduce_scatter"))
        print(
            f"{ranks} ranks: {len(weights)} weights in {gathers} all-gathers and {scatters} reduce-scatters a step; "
            f"{metadata_bytes(weights, ranks) / 1e6:.1f} MB of a checkpoint's metadata a rank",
            flush=True,
        )


if __name__ == "__main__":
    main()
