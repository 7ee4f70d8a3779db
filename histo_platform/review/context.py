"""Parse a request, give it a consistent view of the study, and render its page."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any
from urllib.parse import unquote, urlencode

import jinja2
from pydantic import BaseModel, Field, ValidationError
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.templating import Jinja2Templates

from histo_platform.errors import HistoError, LabelConflict, SettingsError
from histo_platform.review.app_state import AppState
from histo_platform.review.browsing.collection import Collection, EmbeddedFile, Tile
from histo_platform.review.browsing.colouring import check_colouring
from histo_platform.settings.analysis import MAIN
from histo_platform.settings.clinical import baseline_title
from histo_platform.store.reviewed_clusters import Review
from histo_platform.store.study import Study
from histo_platform.wording import counted

_LARGEST_BODY_BYTES = 10_000


def address(study: Study, path: str, **query: object) -> str:
    """Return a URL in the study's analysis, which no cookie holds: two tabs may differ in it."""
    query |= {} if study.analysis == MAIN else {"analysis": study.analysis}
    return f"{path}?{urlencode(query)}" if query else path


def tile_address(tile: Tile) -> str:
    """Return the URL of a tile's image. It names the content, so browsers may cache it."""
    path = f"/slides/{tile.slide.slide_id}/tiles/{tile.tile_id}"
    return address(tile.slide.study, path, of=tile.slide.result_id[:12])


_environment = jinja2.Environment(
    loader=jinja2.PackageLoader("histo_platform.review"), autoescape=True, trim_blocks=True
)
_environment.globals |= {"address": address, "tile_address": tile_address}
_environment.filters |= {
    "baseline_title": baseline_title,
    "counted": counted,
    "percent": lambda share: "<1%" if 0 < share < 0.01 else f"{int(100 * share + 1e-9)}%",
}
templates = Jinja2Templates(env=_environment)


class Parameters(BaseModel):
    """The parameters of all routes, from the URL or from a posted edit."""

    analysis: str = MAIN
    slide_id: str = ""
    tile_id: int | None = None
    cluster: str = ""
    draw: int = Field(0, ge=0)
    by: str = "cluster"
    x: float = Field(0, allow_inf_nan=False)
    y: float = Field(0, allow_inf_nan=False)
    level: int = 0
    column: int = 0
    row: int = 0
    other_slides: bool = False
    find: str = ""
    page: int = Field(1, ge=1)
    label: str | None = None
    artefact: bool = True
    into: int = 2
    seen: int = 0
    model_id: str = ""
    reviewer: str | None = None


@dataclass(frozen=True)
class RequestContext:
    """One request, with its parameters and the study as it was at that moment."""

    app_state: AppState
    request: Request
    params: Parameters

    @cached_property
    def study(self) -> Study:
        """The study, as the analysis that the request names sees it."""
        return self.app_state.study(self.params.analysis)

    @cached_property
    def collection(self) -> Collection:
        """The analysis's published tables, read once for this request."""
        return self.app_state.collection(self.params.analysis)

    @cached_property
    def review(self) -> Review:
        """The clusters with every edit so far, read once for this request."""
        return self.collection.read_review()

    @property
    def slide(self) -> EmbeddedFile:
        """The slide that the request names."""
        if slide := self.collection.slides.get(self.params.slide_id):
            return slide
        if not self.collection.summary:
            raise SettingsError(f"The analysis {self.study.analysis} has no tables yet.")
        raise SettingsError("This study has no such slide, or the slide has no tiles.")

    @property
    def reviewer(self) -> str:
        """The reviewer's name from the request, or else from the cookie that all tabs share."""
        if self.params.reviewer is not None:
            return self.params.reviewer
        return unquote(self.request.cookies.get("histo-reviewer", ""))

    @property
    def stamp(self) -> str:
        """A version string that changes whenever a page's content may have changed."""
        return f"{self.collection.summary.get('number', '')}-{len(self.review.history)}"

    @property
    def sql_is_behind(self) -> bool:
        """Whether some edits have not been published yet."""
        return self.collection.summary.get("last_edit", -1) < len(self.review.history)

    def link(self, path: str, **query: object) -> str:
        """Return the URL of another page of the same analysis."""
        return address(self.study, path, **query)

    def colouring(self, choices: Sequence[str]) -> str:
        """Return the requested colouring, which must be one of `choices`."""
        check_colouring(self.params.by, choices)
        return self.params.by

    def show(self, template: str, **variables: Any) -> Response:
        """Render a template with these variables and with those that all pages use."""
        if self.study.analysis != MAIN and not self.collection.summary:
            template = "waiting"
        names = ("study", "collection", "review", "params", "stamp", "link")
        shared = {name: getattr(self, name) for name in names}
        return templates.TemplateResponse(self.request, f"{template}.html", shared | variables)


def endpoint(
    app_state: AppState, page: Callable[[RequestContext], Response]
) -> Callable[[Request], Awaitable[Response]]:
    """Wrap a page function as an endpoint that validates its parameters and explains errors."""

    async def answer(request: Request) -> Response:
        try:
            context = RequestContext(app_state, request, await _parameters(request))
            return await run_in_threadpool(page, context)
        except HistoError as error:
            return _explain(request, app_state.study(), error)

    return answer


def _explain(request: Request, main: Study, error: HistoError) -> Response:
    if "text/html" not in request.headers.get("accept", ""):
        status = 409 if isinstance(error, LabelConflict) else 400
        return JSONResponse({"message": str(error)}, status)
    study = main.analyses.get(request.query_params.get("analysis", MAIN), main)
    variables = {"message": str(error), "study": study, "link": partial(address, study)}
    return templates.TemplateResponse(request, "message.html", variables, 404)


async def _parameters(request: Request) -> Parameters:
    try:
        if request.method != "POST":
            return Parameters.model_validate({**request.query_params, **request.path_params})
        params = Parameters.model_validate_json(await _small_body(request))
    except ValidationError as error:
        first = error.errors()[0]
        raise SettingsError(": ".join(map(str, [*first["loc"], first["msg"]]))) from None
    params.analysis = request.query_params.get("analysis", params.analysis)
    return params


async def _small_body(request: Request) -> bytes:
    body = b""
    async for chunk in request.stream():
        if len(body := body + chunk) > _LARGEST_BODY_BYTES:
            raise SettingsError(f"An edit may hold at most {_LARGEST_BODY_BYTES:,} bytes.")
    return body
