"""The foundation encoders' networks, beside eager timm under autocast, which is TRIDENT's way.

    python -m benchmarks.encoders                  # speed, on the best device here
    python -m benchmarks.encoders --blocks 4       # the same with shallow networks, for a slow CPU
    python -m benchmarks.encoders --load virchow2  # memory and time until the first tile

The weights are random, which changes neither time nor memory. A CPU without bfloat16 would only
emulate autocast, so its baseline is float32. On a CPU both sides run on one core, and CPU time is
counted, so that other work on the machine matters less.
"""

import argparse
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import safetensors.torch
import torch

from benchmarks.results import report
from histo_platform.encoders import load_encoder
from histo_platform.encoders.agreement import cosines, probe_tiles
from histo_platform.encoders.architecture import create_network
from histo_platform.encoders.devices import choose_device, has_native_bfloat16
from histo_platform.encoders.encoder import Encoder
from histo_platform.encoders.engine import Tiles, normalize
from histo_platform.encoders.network import copy_network
from histo_platform.model_zoo.built_in import BUILT_IN

NETWORKS = {"phikon": "ViT-B/16", "uni": "ViT-L/16", "virchow2": "ViT-H/14"}
TARGETS = {"CPU without bfloat16": 1.0, "CPU with bfloat16": 1.4, "GPU": 2.0}
GPU_BASELINE_BATCH = 512
CPU_BASELINE_BATCH = 8
"""Small enough for the caches. TRIDENT's default is 64, which `--timm-batch` can give."""


def write_random_weights(name: str, arguments: dict[str, Any], path: Path) -> Path:
    """Write weights that keep activations at a trained network's scale."""
    tensors = create_network(name, arguments, empty=True).state_dict()
    torch.manual_seed(0)
    for key, tensor in tensors.items():
        if tensor.ndim > 1:
            limit = (3 / tensor[0].numel()) ** 0.5
            tensor.uniform_(-limit, limit)
        else:
            tensor.fill_(0.0 if key.endswith("bias") else 0.3 if "gamma" in key else 1.0)
    safetensors.torch.save_file(tensors, path)
    return path


def eager_timm(encoder: Encoder, tiles: Tiles) -> Callable[[], np.ndarray]:
    """Return the baseline. Its images are normalised and on the device beforehand."""
    device, network = torch.device(encoder.device), copy_network(encoder.network, encoder.device)
    affine = torch.from_numpy(tiles.affine)[None]
    images = (
        normalize(torch.from_numpy(tiles.pixels), affine, torch.float32).contiguous().to(device)
    )
    is_cpu = device.type == "cpu"
    dtype, uses_half = (torch.bfloat16, has_native_bfloat16()) if is_cpu else (torch.float16, True)

    def run() -> np.ndarray:
        with torch.inference_mode(), torch.autocast(device.type, dtype, enabled=uses_half):
            return network(images).float().cpu().numpy()

    return run


def measure_speed(name: str, device: str, options: argparse.Namespace) -> dict[str, Any]:
    """Time our form and the baseline in turns, and keep the best time of each."""
    arguments, is_cpu = {"depth": options.blocks} if options.blocks else {}, device == "cpu"
    timm_batch = options.timm_batch or (CPU_BASELINE_BATCH if is_cpu else GPU_BASELINE_BATCH)
    with tempfile.TemporaryDirectory() as folder:
        weights = write_random_weights(name, arguments, Path(folder, "random.safetensors"))
        encoder = load_encoder(name, weights, device=device, arguments=arguments)
        engine = encoder.engine(224, 224, expected_tiles=10**9)
        probe = probe_tiles(224, 224, encoder.normalization)

        def batch(count: int) -> Tiles:
            return Tiles(np.resize(probe.pixels, (count, 224, 224, 3)), probe.affine)

        # A GPU's uploads overlap with its work only if several batches are under way.
        ours, at_once = batch(engine.batch_size), 1 if is_cpu else 2 * engine.lanes

        def run_ours() -> np.ndarray:
            return np.vstack([f.result() for f in [engine.submit([ours]) for _ in range(at_once)]])

        runs = {"ours": run_ours, "timm": eager_timm(encoder, batch(timm_batch))}
        clock = time.process_time if is_cpu else time.perf_counter
        speeds, found = dict.fromkeys(runs, 0.0), {}
        for _ in range(options.repeats):
            for side, run in runs.items():
                start = clock()
                found[side] = run()
                speeds[side] = max(speeds[side], len(found[side]) / (clock() - start))
    case = f"CPU {'with' if has_native_bfloat16() else 'without'} bfloat16" if is_cpu else "GPU"
    return {
        "encoder": name,
        "network": NETWORKS.get(name, BUILT_IN[name].network),
        "blocks": len(encoder.network.blocks),
        "case": case,
        "form": engine.description,
        "batch": engine.batch_size,
        "tiles_per_second": round(speeds["ours"], 3),
        "timm_batch": timm_batch,
        "timm_tiles_per_second": round(speeds["timm"], 3),
        "speed_up": round(speeds["ours"] / speeds["timm"], 2),
        "target": TARGETS[case],
        "least_cosine": float(cosines(found["ours"][:2], found["timm"][:2]).min()),
    }


def measure_loading(name: str, weights: Path, device: str) -> dict[str, Any]:
    """Load and check an encoder. Run in a fresh process, so that its memory is all its own."""
    process, peaks, finished = psutil.Process(), [0, 0], threading.Event()

    def memory() -> list[int]:
        """Resident bytes: its own, and with the mapped files, which the system can drop."""
        now = process.memory_info()
        return [now.rss - now.shared, now.rss]

    def watch() -> None:
        while not finished.wait(0.05):
            peaks[:] = map(max, peaks, memory())

    before, start, start_cpu = memory(), time.perf_counter(), time.process_time()
    threading.Thread(target=watch, daemon=True).start()
    side_px = BUILT_IN[name].tile_px
    engine = load_encoder(name, weights, device=device).engine(side_px, side_px)
    finished.set()
    own, resident = ((peak - base) / 1e9 for peak, base in zip(peaks, before, strict=True))
    return {
        "encoder": name,
        "form": engine.description,
        "file_gb": round(weights.stat().st_size / 1e9, 2),
        "peak_own_gb": round(own, 2),
        "peak_with_mapped_file_gb": round(resident, 2),
        "seconds": round(time.perf_counter() - start, 1),
        "cpu_seconds": round(time.process_time() - start_cpu, 1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", default=list(NETWORKS), help="built-in ViTs")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--blocks", type=int, help="build only this many blocks")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--timm-batch", type=int, help="tiles in a batch of the baseline")
    parser.add_argument("--load", action="store_true", help="measure loading, and not speed")
    options = parser.parse_args()
    device, rows = choose_device(options.device), []
    if options.load:
        for name in options.names:
            with (
                tempfile.TemporaryDirectory() as folder,
                ProcessPoolExecutor(1, get_context("spawn")) as fresh,
            ):
                weights = write_random_weights(name, {}, Path(folder, "random.safetensors"))
                rows.append(fresh.submit(measure_loading, name, weights, device).result())
        report("encoder_loading", rows, merge_on=["encoder", "form"])
        return
    torch.set_num_threads(1)
    rows = [measure_speed(name, device, options) for name in options.names]
    report("encoders", rows, merge_on=["encoder", "blocks", "case", "timm_batch"])


if __name__ == "__main__":
    main()
