"""`histo run` on real scans, against OpenSlide and timm used plainly."""

import shutil

import numpy as np
import openslide
import pytest
import timm
import torch
from PIL import Image

from histo_platform.encoders.weights import locate_weights
from histo_platform.errors import EncoderError
from histo_platform_tests.shared_data import shared

LEAST_COSINE = {"CMU-1-Small-Region.svs": 0.999, "ffc70bf605de30aaa936533397a29d9c.tiff": 0.99}


def test_every_stored_embedding_matches_openslide_and_timm_in_float32(study):
    study.slide("").mkdir(parents=True)
    for file in LEAST_COSINE:
        shutil.copy(shared(f"data/slides/{file}"), study.slide(file))
    try:
        weights = locate_weights("dino-vit-s")
    except EncoderError as error:
        pytest.skip(str(error))
    study.set(tiles={"size": None}, encoder={"name": "dino-vit-s", "weights": None})
    assert study.command("run").returncode == 0

    model = timm.create_model("vit_small_patch16_224.dino", checkpoint_path=weights).eval()
    mean, std = (np.float32(model.pretrained_cfg[name]) for name in ("mean", "std"))
    for file, least in LEAST_COSINE.items():
        rows = study.sql(
            "SELECT x, y, size, embedding FROM tiles NATURAL JOIN embeddings "
            f"JOIN slides USING (slide_id) WHERE file = '{file}'"
        )
        with openslide.OpenSlide(study.slide(file)) as slide:
            tiles = [plain_tile(slide, x, y, size) for x, y, size, _ in rows]
        pixels = torch.from_numpy((np.float32(tiles) / 255 - mean) / std).permute(0, 3, 1, 2)
        with torch.inference_mode():
            expected = torch.cat([model(batch) for batch in pixels.split(8)])
        cosines = torch.cosine_similarity(expected, torch.tensor([row[3] for row in rows]))
        print(f"{file}: {len(rows)} tiles, least cosine {cosines.min():.5f}")
        assert len(rows) > 40 and cosines.min() >= least


def plain_tile(slide, x, y, size):
    region = slide.read_region((x, y), 0, (size, size))
    on_white = Image.alpha_composite(Image.new("RGBA", region.size, "white"), region)
    return np.asarray(on_white.convert("RGB").resize((224, 224), Image.BICUBIC))
