import argparse
import hashlib
import os
import subprocess
import sys

import numpy as np
import pytest
import safetensors.torch
import timm
import torch

from histo_platform.encoders import load_encoder
from histo_platform.encoders.network import fit_to_tiles, load_network
from histo_platform.errors import EncoderError
from histo_platform.model_zoo.built_in import BUILT_IN
from histo_platform_tests.encoders.conftest import SMALL_XCIT, tiles_of
from histo_platform_tests.tiny_encoder import NAME


def same_tensors(network, tensors):
    return all(torch.equal(value, tensors[key]) for key, value in network.state_dict().items())


def test_a_built_in_encoder_takes_every_tensor_from_the_file(weights_of):
    path = weights_of("xcit_small_12_p16_224")
    encoder = load_encoder("prostate-s", path)
    assert same_tensors(encoder.network, torch.load(path)) and encoder.per_slide
    assert encoder.weights_hash == hashlib.sha256(path.read_bytes()).hexdigest()
    assert np.isfinite(encoder.embed(tiles_of(1, 224))).all()


@pytest.mark.parametrize(
    "saved_as",
    [
        lambda tensors: {"state_dict": tensors, "epoch": 3},
        lambda tensors: {"state_dict": tensors, "args": argparse.Namespace(lr=0.1)},
        lambda tensors: {"teacher": {f"module.backbone.{k}": v for k, v in tensors.items()}},
        lambda tensors: {**tensors, "head.weight": torch.zeros(9, 64), "head.bias": torch.zeros(9)},
    ],
)
def test_checkpoints_load_as_training_scripts_save_them(saved_as, weights_of, tmp_path):
    tensors = torch.load(weights_of())
    torch.save(saved_as(tensors), tmp_path / "saved.pth")
    assert same_tensors(load_network(NAME, tmp_path / "saved.pth"), tensors)


def test_half_precision_safetensors_load_as_float32(weights_of, tmp_path):
    tensors = {key: value.half() for key, value in torch.load(weights_of()).items()}
    safetensors.torch.save_file(tensors, tmp_path / "half.safetensors")
    network = load_network(NAME, tmp_path / "half.safetensors")
    assert network.norm.weight.dtype == torch.float32 and same_tensors(network, tensors)


def test_xcits_original_key_names_are_converted(weights_of, tmp_path):
    tensors = torch.load(weights_of(SMALL_XCIT))
    original = {key.replace("pos_embed", "pos_embeder"): value for key, value in tensors.items()}
    for prefix in ("cls_attn_blocks.0.attn", "cls_attn_blocks.1.attn"):
        for kind in ("weight", "bias"):
            parts = [original.pop(f"{prefix}.{part}.{kind}") for part in "qkv"]
            original[f"{prefix}.qkv.{kind}"] = torch.cat(parts)
    torch.save(original, tmp_path / "dino.pth")
    assert same_tensors(load_network(SMALL_XCIT, tmp_path / "dino.pth"), tensors)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda tensors: tensors.pop("norm.bias"), "missing, such as norm.bias"),
        (lambda tensors: tensors.update(extra=torch.ones(1)), "unexpected, such as extra"),
        (lambda tensors: tensors.update({"norm.bias": torch.ones(3)}), "shape, such as norm.bias"),
    ],
)
def test_keys_are_strict(spoil, message, weights_of, tmp_path):
    tensors = torch.load(weights_of())
    spoil(tensors)
    torch.save(tensors, tmp_path / "spoilt.pth")
    with pytest.raises(EncoderError, match=message):
        load_network(NAME, tmp_path / "spoilt.pth")


def test_another_architectures_file_is_refused(weights_of):
    with pytest.raises(EncoderError, match="does not hold weights for prostate-s"):
        load_encoder("prostate-s", weights_of())


def test_weights_for_patches_of_another_size_are_refused(tmp_path):
    torch.save(timm.create_model(NAME, patch_size=8).state_dict(), tmp_path / "p8.pth")
    with pytest.raises(EncoderError, match="of another shape"):
        load_network(NAME, tmp_path / "p8.pth")


@pytest.mark.parametrize("name", [NAME, "dino-vit-s"])
def test_weights_trained_at_the_tiles_size_keep_their_positions_exactly(name, tmp_path):
    architecture = BUILT_IN[name].network if name in BUILT_IN else name
    tensors = timm.create_model(architecture, img_size=256).state_dict()
    torch.save(tensors, tmp_path / "256.pth")
    assert same_tensors(fit_to_tiles(load_network(name, tmp_path / "256.pth"), 256, 256), tensors)


def test_code_in_a_checkpoint_is_not_run(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"norm.bias": MakesFolder()}, tmp_path / "code.pth")
    with pytest.raises(EncoderError, match="unsafe"):
        load_network(NAME, tmp_path / "code.pth")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("length", [0, 1000])
def test_a_cut_file_is_named(length, weights_of, tmp_path):
    (tmp_path / "cut.pth").write_bytes(weights_of().read_bytes()[:length])
    with pytest.raises(EncoderError, match=r"cut\.pth cannot be read"):
        load_network(NAME, tmp_path / "cut.pth")


def test_an_encoder_loads_on_a_cpu_without_the_compiler_which_still_works_afterwards(tmp_path):
    script = """if True:
        import sys
        from histo_platform.encoders import load_encoder
        load_encoder("test_vit.r160_in1k", sys.argv[1], device="cpu")
        assert not {"torch._dynamo", "torch._dynamo.utils"} & set(sys.modules)
        import torch
        from timm.layers import disable_compiler
        from torchvision.ops import roi_align
        assert sys.modules[roi_align.__module__].is_compile_supported("cpu")
        assert torch.compiler.disable.__module__ == "torch.compiler"
        assert disable_compiler(lambda n: n + 1)(1) == 2
    """
    torch.save(timm.create_model("test_vit", num_classes=0).state_dict(), tmp_path / "w.pth")
    subprocess.run([sys.executable, "-c", script, tmp_path / "w.pth"], check=True)
