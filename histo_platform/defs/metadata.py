"""What Dagster's UI shows of a result: links, pictures and tables."""

import base64
import io
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

import dagster as dg

from histo_platform.store.step_results import Stored
from histo_platform.store.study import REPORTS_ROUTE, Study

_THUMBNAIL_PX = 256  # Half of a stored one, which the JPEG decoder makes at no cost.
_USUAL_REVIEW_ADDRESS = "http://127.0.0.1:3001"


def step_metadata(
    study: Study, cohort: str | None, stored: Stored, is_served: bool
) -> dict[str, Any]:
    """Convert a step's `metadata` and notes. `is_served` says that the reports have an address."""

    def convert(value: Any) -> Any:
        if isinstance(value, list):
            return table(value) if isinstance(value[0], dict) else bullets(value)
        if not isinstance(value, dict):
            return value
        if value["kind"] == "picture":
            return picture((stored.folder / value["path"]).read_bytes(), "png")
        if value["kind"] == "review app":
            return review_link(study, value["path"])
        page = study.report_folder(cohort or "") / value["path"]
        address = f"{REPORTS_ROUTE}/{quote(page.relative_to(study.root / 'reports').as_posix())}"
        return dg.MetadataValue.url(address) if is_served else dg.MetadataValue.path(page)

    shown = {**stored.metadata, "notes": list(stored.notes)}
    return {name: convert(value) for name, value in shown.items() if value != []}


def review_link(study: Study, page: str = "") -> dg.MetadataValue:
    """Link to a page of the review app, which answers while `histo serve` runs."""
    file = study.review_address_file
    address = file.read_text().strip() if file.exists() else _USUAL_REVIEW_ADDRESS
    return dg.MetadataValue.url(
        f"{address}/{page}" + f"?analysis={study.analysis}" * bool(study.option)
    )


def plain(text: str) -> str:
    """Escape users' text, for places where the UI renders Markdown."""
    return re.sub(r"([\\`*_\[\]<>|!#])", r"\\\1", text)


def bullets(lines: list[str]) -> dg.MetadataValue:
    """Show lines of text as a list."""
    return dg.MetadataValue.md("\n".join(f"- {plain(line.strip())}" for line in lines))


def picture(content: bytes, kind: str) -> dg.MetadataValue:
    """Show a PNG or JPEG."""
    return dg.MetadataValue.md(
        f"![](data:image/{kind};base64,{base64.b64encode(content).decode()})"
    )


def thumbnail(path: Path) -> dg.MetadataValue:
    """Show a slide's overview, made small, since the event log keeps one for every slide."""
    from PIL import Image

    with Image.open(path) as image:
        factor = 2 ** ((max(image.size) - 1) // _THUMBNAIL_PX).bit_length()
        # The decoder shrinks it, which is five times as fast as resizing.
        image.draft("RGB", (max(1, image.width // factor), max(1, image.height // factor)))
        image.save(small := io.BytesIO(), "jpeg", quality=50, subsampling="4:4:4", optimize=True)
    return picture(small.getvalue(), "jpeg")


def table(rows: list[dict[str, Any]]) -> dg.MetadataValue:
    """Show rows as a table."""

    def rounded(row: Mapping[str, Any]) -> dg.TableRecord:
        return dg.TableRecord(
            {k: round(v, 4) if isinstance(v, float) else v for k, v in row.items()}
        )

    columns = [dg.TableColumn(name) for name in rows[0]] if rows else []
    return dg.MetadataValue.table(list(map(rounded, rows)), dg.TableSchema(columns))
