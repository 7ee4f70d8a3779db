"""The step that tests each cluster and label against each clinical variable."""

from collections.abc import Mapping, Sequence
from typing import Any

import polars as pl

from histo_platform.clinical.own_columns import are_codes
from histo_platform.settings.outcomes import OutcomeSettings
from histo_platform.steps.cohort_slides import slides_of
from histo_platform.steps.step import Context, Skipped, step
from histo_platform.store.step_results import Output
from histo_platform.store.tables import COHORT, Table, real, text, whole
from histo_platform.wording import some_of

CLUSTER_ASSOCIATIONS = Table(
    "cluster_associations",
    "Each cluster's or label's fraction against each of patient_variables, within sites",
    (
        COHORT,
        text("variable", "As in patient_variables"),
        text("cluster", "The cluster's or label's name"),
        real("effect", "Rank correlation within sites; without a sign for over two categories"),
        real("p_value", "From permutations of patients within sites"),
        real("q_value", "Benjamini and Hochberg's false discovery rate, over these features' rows"),
        text("features", "Whose fraction it is: clusters or labels"),
        text("measure", "correlation, or multiple correlation for over two categories"),
        text("level", "For categories: the one in which the fraction is high if the effect is"),
        whole("n", "Patients with both the variable and fractions"),
    ),
)


@step(
    group="outcomes",
    needs=["cohort_slides", "patients", "cluster_fractions"],
    tables=[CLUSTER_ASSOCIATIONS],
    inputs=lambda context: [
        context.cohort.awaited,
        context.settings.model_dump(include={"outcomes"}),
    ],
    kinds=["numpy", "duckdb"],
)
def cluster_associations(context: Context) -> Output:
    """Each cluster and label against each clinical variable, within sites, with false discovery
    rates.
    """
    patients, pooled = context.require("patients"), context.require("cluster_fractions")
    variables = patients.table("patient_variables")
    if context.cohort.awaited or variables.is_empty():
        raise Skipped
    sites, outcomes = slides_of(context).site_of, list(context.settings.outcomes.values())

    def tested(noun: str) -> list[dict[str, Any]]:
        def compute() -> Output:
            fractions = pooled.table(f"{noun}_fractions").rename({noun: "cluster"})
            rows = association_rows(fractions, variables, sites, outcomes)
            return Output(context.frames(cluster_associations=rows))

        # A new label leaves the clusters' tests as they were.
        hashes = pooled.table_hash(f"{noun}_fractions"), patients.table_hash("patient_variables")
        inputs = ["associations", hashes, sites, [each.model_dump() for each in outcomes]]
        found = context.cached(inputs, compute).rows(CLUSTER_ASSOCIATIONS.name)
        return [row | {"features": f"{noun}s"} for row in found]

    nouns = [noun for noun in ("cluster", "label") if f"{noun}_fractions" in pooled.table_names]
    rows = [row for noun in nouns for row in tested(noun)]
    untested = sorted(set(variables["variable"]) - {row["variable"] for row in rows})
    note = (
        f"Clusters were not tested against {some_of(untested)}: too few patients, too many "
        "categories, or no two patients of a site differ."
    )
    return Output(
        context.frames(cluster_associations=rows),
        notes=[note] if rows and untested else [],
        metadata={"tests": len(rows), "q < 0.05": sum(row["q_value"] < 0.05 for row in rows)},
    )


def association_rows(
    fractions: pl.DataFrame,
    variables: pl.DataFrame,
    sites: Mapping[str, str],
    outcomes: Sequence[OutcomeSettings] = (),
) -> list[dict[str, Any]]:
    """Test `fractions` (patient_id, cluster, fraction) against the rows of `patient_variables`."""
    import numpy as np

    from histo_platform.clinical.associations import associate, permutations_for, q_values

    fractions = fractions.filter(pl.col("fraction").fill_nan(0).sum().over("patient_id") > 0)
    names = fractions["cluster"].unique(maintain_order=True).to_list()
    in_order = fractions.sort(pl.col("cluster").cast(pl.Enum(names)))
    described = in_order.group_by("patient_id").agg("fraction")
    known = variables.join(described, on="patient_id", maintain_order="left")
    by_variable = known.partition_by("variable")
    permutations, rows = permutations_for(len(names) * len(by_variable)), []
    for own in by_variable:
        name, numbers = own["variable"][0], own["number"]
        is_unordered = numbers.has_nulls() or are_codes(name, numbers, outcomes)
        found = associate(
            own["fraction"].list.to_array(len(names)).to_numpy().T,
            np.array((own["value"] if is_unordered else numbers).to_list()),
            np.array([sites.get(patient, "") for patient in own["patient_id"]]),
            permutations,
        )
        if not found:
            continue
        measure = "correlation" if found.is_signed else "multiple correlation"
        shared = {"variable": name, "measure": measure, "n": len(own)}
        results = zip(names, found.effect, found.p_value, found.levels, strict=True)
        rows += [
            shared | {"cluster": cluster, "effect": effect, "p_value": p_value, "level": level}
            for cluster, effect, p_value, level in results
            if np.isfinite(p_value)
        ]
    rates = q_values(np.array([row["p_value"] for row in rows]))
    return [row | {"q_value": float(q)} for row, q in zip(rows, rates, strict=True)]
