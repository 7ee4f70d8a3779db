"""Events and pictures for Dagster's UI."""

import base64
import io
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import dagster as dg
from PIL import Image

from histo_platform.store.study import Study

_THUMBNAIL_PX = 480
_USUAL_REVIEW_ADDRESS = "http://127.0.0.1:3001"


def materialization(
    asset: str, partition: str | None, version: str, metadata: Mapping[str, Any]
) -> dg.AssetMaterialization:
    """Unlike a `MaterializeResult`, this marks one partition done and not the run's whole range."""
    tags = {"dagster/data_version": version}
    return dg.AssetMaterialization(asset, partition=partition, metadata=metadata, tags=tags)


def evaluation(
    check: dg.AssetCheckSpec,
    partition: str | None,
    fault: str | None,
    severity: dg.AssetCheckSeverity = dg.AssetCheckSeverity.WARN,
    **metadata: Any,
) -> dg.AssetCheckEvaluation:
    return dg.AssetCheckEvaluation(
        asset_key=check.asset_key,
        check_name=check.name,
        passed=fault is None,
        severity=severity,
        description=fault and plain(fault),
        metadata=metadata,
        partition=partition,
    )


def review_link(study: Study, page: str = "") -> dg.MetadataValue:
    """Into the review app, which answers while `histo serve` runs."""
    file = study.review_address_file
    address = file.read_text().strip() if file.exists() else _USUAL_REVIEW_ADDRESS
    return dg.MetadataValue.url(f"{address}/{page}")


def plain(text: str) -> str:
    """Users' text, for places where the UI renders Markdown."""
    return re.sub(r"([\\`*_\[\]<>|!#])", r"\\\1", text)


def picture(content: bytes, kind: str) -> dg.MetadataValue:
    return dg.MetadataValue.md(
        f"![](data:image/{kind};base64,{base64.b64encode(content).decode()})"
    )


def thumbnail(path: Path) -> dg.MetadataValue:
    """Small, since the event log keeps one for every slide."""
    with Image.open(path) as image:
        if max(image.size) <= _THUMBNAIL_PX:
            return picture(path.read_bytes(), "jpeg")
        image.thumbnail((_THUMBNAIL_PX, _THUMBNAIL_PX))
        image.save(small := io.BytesIO(), "jpeg", quality=75)
    return picture(small.getvalue(), "jpeg")


def table(rows: list[dict[str, Any]]) -> dg.MetadataValue:
    rounded = [
        {
            name: round(value, 4) if isinstance(value, float) else value
            for name, value in row.items()
        }
        for row in rows
    ]
    columns = [dg.TableColumn(name) for name in rows[0]] if rows else []
    return dg.MetadataValue.table(list(map(dg.TableRecord, rounded)), dg.TableSchema(columns))
