"""Where a model can run."""

from histo_platform.errors import EncoderError


def available_devices() -> list[str]:
    """One entry for each CUDA GPU; failing that `mps`, and failing that `cpu`."""
    import torch

    if torch.cuda.is_available():
        return [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    return ["mps" if torch.backends.mps.is_available() else "cpu"]


def choose_device(wanted: str | None) -> str:
    present = available_devices()
    if wanted is None or wanted == "auto":
        return present[0]
    allowed = sorted({*present, "cpu"})
    device = "cuda:0" if wanted == "cuda" else wanted
    if device not in allowed:
        raise EncoderError(f"There is no device {wanted!r} here; choose from {', '.join(allowed)}.")
    return device


def has_native_bfloat16() -> bool:
    """Whether this CPU multiplies bfloat16 itself. Emulated, it is slower than float32."""
    import torch

    return (
        torch.backends.mkldnn.is_available()
        and torch.cpu._is_avx512_bf16_supported()
        # Also false when ONEDNN_MAX_CPU_ISA holds oneDNN to older instructions.
        and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )
