"""One slide as the planner sees it: its file, its record, and whether they still agree."""

import re
import unicodedata
from dataclasses import dataclass, replace
from typing import Any

from histo_platform.ingest.recipe import Recipe
from histo_platform.slides.formats import SlideFile
from histo_platform.slides.losses import lost_tissue_warning
from histo_platform.store.files import digest
from histo_platform.store.records import SlideRecord, SlideResult

MAX_ATTEMPTS = 3


@dataclass
class PlannedSlide:
    slide_id: str
    cohort: str
    file: str
    found: SlideFile | None
    """None for imported embeddings, and for a vanished file whose removal is unconfirmed."""
    record: SlideRecord | None
    recipes: list[Recipe]
    stated_patient: str | None
    """From `slides.csv` or `patient_pattern`."""
    stated_site: str | None
    """From `slides.csv` or the cohort's `site`."""
    refusal: str | None
    """Why it fails without being opened."""
    is_damaged: bool = False
    """Whether its stored tiles or embeddings were deleted or cut short."""

    def __post_init__(self) -> None:
        self.file_is_unchanged = self._is_unchanged()
        self.stored_recipe = self._find_recipe()
        self.current = self._current_record()
        self.result = self.current.result if self.current and not self.refusal else None

    @property
    def name(self) -> str:
        """No other slide of the study has it."""
        return f"{self.cohort}/{self.file}"

    @property
    def stem(self) -> str:
        return self.found.stem if self.found else self.record.stem if self.record else self.file

    def _is_unchanged(self) -> bool:
        if not self.record:
            return False
        return self.record.imported or not self.found or self.found.stamp == self.record.stamp

    def _current_record(self) -> SlideRecord | None:
        """Return the record, if it is about this file under these settings.

        Copying a study changes the times of its files. So a file that has kept its size keeps
        its results too, until a run has compared its bytes.
        """
        if not self.record or self.is_damaged:
            return None
        if not self.file_is_unchanged and self.found and self.found.size != self.record.size:
            return None
        if self.record.result and self.record.result.n_tiles:
            return self.record if self.stored_recipe else None
        fitting = self.recipes if self.record.result else self.recipes[-1:]
        return self.record if self.record.recipe_id in [r.id for r in fitting] else None

    def _find_recipe(self) -> Recipe | None:
        """Find its record's recipe, if the settings still give that, with any release's reader."""
        stored = self.record and self.record.recipe_id
        for recipe in self.recipes:
            for each in (recipe, *recipe.earlier):
                if each.id == stored:
                    return each
        return None

    @property
    def other_sample(self) -> SlideResult | None:
        """Its stored result, if only `[tiles] sample` has changed since."""
        result = (
            self.record and self.file_is_unchanged and not self.is_damaged and self.record.result
        )
        if not result or result.sample == self.recipes[-1].sample:
            return None
        recipes = (each for recipe in self.recipes for each in (recipe, *recipe.earlier))
        fits = any(replace(each, sample=result.sample).id == result.recipe_id for each in recipes)
        return result if fits else None

    @property
    def is_from_earlier_reader(self) -> bool:
        return bool(self.stored_recipe and self.stored_recipe not in self.recipes)

    @property
    def warning(self) -> str | None:
        """Why its tiles may not stand for its tissue."""
        warning = self.result and lost_tissue_warning(
            self.result.n_tissue_tiles, self.result.dropped
        )
        if warning and self.is_from_earlier_reader:
            return f"{warning} An earlier release read it; `histo run --reread` may keep more."
        return warning or None

    @property
    def content_hash(self) -> str | None:
        return self.current.content_hash if self.current else None

    @property
    def stale(self) -> str | None:
        """Why it must be processed; None when it need not or cannot be."""
        if (self.current and self.file_is_unchanged) or self.refusal or not self.found:
            return None
        if not self.record:
            return "new"
        if self.is_damaged:
            return "stored files damaged"
        if self.is_from_earlier_reader and self.file_is_unchanged:
            return "an earlier release got no tiles"
        if self.other_sample:
            return "sample changed"
        return "settings changed" if self.file_is_unchanged else "file changed"

    @property
    def is_awaited(self) -> bool:
        """Whether the tables must leave it out until it has been processed."""
        return not self.current and self.stale is not None

    @property
    def failure(self) -> str | None:
        if self.refusal or not self.current:
            return self.refusal
        if self.current.transient_failures >= MAX_ATTEMPTS:
            return (
                f"{self.current.reason} After {self.current.transient_failures} attempts, it is "
                "skipped until the file changes or you run `histo run --retry`."
            )
        return self.current.reason

    def work(self, retry: str = "none") -> str | None:
        """Say why to process it, or None.

        `retry` adds the "transient" failures, or "all" of them. "reread" also adds the slides
        that an earlier release read.
        """
        if retry == "reread" and self.is_from_earlier_reader and self.found and not self.refusal:
            return self.stale or "an earlier release read it"
        if self.stale or self.refusal or not (self.found and self.current and self.current.reason):
            return self.stale
        is_transient = 0 < self.current.transient_failures < MAX_ATTEMPTS
        is_retried = is_transient if retry == "transient" else retry != "none"
        return "failed before" if is_retried else None

    @property
    def state(self) -> list[Any]:
        """All about it that the tables show."""
        result = self.result and self.result.result_id
        return [self.file, result, self.failure, self.stated_patient, self.stated_site]


def slide_id(cohort: str, file: str) -> str:
    """Name a slide after its cohort and path. The name is also its Dagster partition."""
    return f"{_plain(f'{cohort}/{file}')}-{digest(cohort, file)[:8]}"


def cohort_key(cohort: str) -> str:
    """The cohort's Dagster partition."""
    return cohort if _plain(cohort) == cohort else f"{_plain(cohort)}-{digest(cohort)[:8]}"


def _plain(text: str) -> str:
    """Safe as a file name, in an address and as a partition key."""
    ascii_text = unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode()
    return re.sub(r"[^\w-]+", "_", ascii_text)[-80:].lstrip("-")
