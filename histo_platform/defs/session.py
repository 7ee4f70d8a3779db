"""What the runs of one `histo run` share, so that the encoder is loaded only once."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from histo_platform.embedding.job import Progress
from histo_platform.ingest.embed import Ingested
from histo_platform.ingest.plan import Plan
from histo_platform.ingest.workers.supervisor import Supervisor

if TYPE_CHECKING:
    from histo_platform.defs.agreement import Agreement
    from histo_platform.ingest.predicting import Scored


@dataclass
class Session:
    plans: dict[str, Plan]
    retry: str = "all"
    """As for `PlannedSlide.work`. Choosing a slide that failed is asking for another attempt."""
    workers: Supervisor | None = None
    on_progress: Callable[[Progress], None] = lambda progress: None
    on_slide: Callable[[Ingested], None] = lambda ingested: None
    on_scoring: Callable[[str, int, int], None] = lambda what, done, total: None
    scored: "list[Scored]" = field(default_factory=list)
    agreement: "Agreement | None" = None
    is_updated: bool = False
    """Whether every step has run since the plans were made."""
