"""Tables of evidence, as users have them, made into participants by models."""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from pbcm_jax.analysis.checks import observed_gof, require_nats
from pbcm_jax.analysis.decisions.rules import Rule, penalties_of
from pbcm_jax.analysis.records.record import Record
from pbcm_jax.outcome import ANSWERS

if TYPE_CHECKING:
    import pandas as pd

MOST_PARTICIPANTS, MOST_MODELS = 100_000, 100
_LABELS = re.compile(
    r"(participant|subject|subj|sub|person|pp|id|index)[ _.]?(id|nr|no)?|unnamed.*"
)
_CRITERIA = re.compile(r"(?<![a-z])[ab]ic(?![a-z])", re.IGNORECASE)


def as_log_evidence(given: Any, criterion: str | None = None) -> "pd.DataFrame":
    """From a table with a column for each model, or from `fit_group`'s by a `criterion`."""
    import pandas as pd

    if not (isinstance(given, pd.DataFrame | Mapping) or np.ndim(given) == 2):
        raise TypeError(
            "log_evidence must be a table with a row for each participant, and a column for each "
            "model."
        )
    table = pd.DataFrame(given)
    if {"participant", "model", "status"} <= set(table.columns):
        return _checked(_from_fits(table, criterion or "bic"))
    if criterion is not None:
        raise ValueError(
            "evidence= picks a column of fit_group's table. Leave it out for log evidences."
        )
    numbers = table.map(_number)
    # Log evidences are whole numbers only in made-up tables, and then all are.
    whole = (numbers % 1 == 0).all() & (numbers > 0).any()
    for name, is_whole in whole.items():
        if (
            _LABELS.fullmatch(str(name).strip().lower())
            or is_whole
            and (numbers % 1 > 0).any(axis=None)
            and len(table) > 2
        ):
            raise ValueError(
                f"Column {name!r} of log_evidence seems to describe the participants, and not to "
                f"be a model. Use table.set_index({name!r}), or drop or rename it."
            )
        if _CRITERIA.search(str(name)) and (numbers[name] > 0).all(axis=None):
            raise ValueError(
                f"Column {name!r} of log_evidence seems to hold a criterion where lower is better. "
                "Give minus half of a BIC or an AIC."
            )
    return _checked(table)


def _checked(table: "pd.DataFrame") -> "pd.DataFrame":
    if not (1 <= len(table) <= MOST_PARTICIPANTS and 2 <= table.shape[1] <= MOST_MODELS):
        raise ValueError(
            f"log_evidence has {len(table):,} rows and {table.shape[1]:,} columns. Give a row for "
            f"each of 1 to {MOST_PARTICIPANTS:,} participants, and a column for each of 2 to "
            f"{MOST_MODELS} models."
        )
    for kind, labels in ("model", table.columns), ("participant", table.index):
        for label in labels[labels.duplicated()][:1]:
            raise ValueError(f"log_evidence has the {kind} {label!r} twice.")
    numbers = table.map(_number)
    for row, column in np.argwhere(~(numbers < np.inf))[:1]:
        raise ValueError(
            f"log_evidence holds {table.iat[row, column]!r} for participant {table.index[row]!r} "
            f"and model {table.columns[column]!r}. Give a number, or -inf where the data are "
            "impossible. Refit a failed fit, or leave that participant out."
        )
    for who in numbers.index[(numbers == -np.inf).all(axis=1)][:1]:
        raise ValueError(f"The data of participant {who!r} are impossible under every model.")
    return numbers


def _number(cell: Any) -> float:
    try:
        return float(cell)
    except (TypeError, ValueError):
        return np.nan


def _from_fits(fits: "pd.DataFrame", criterion: str) -> "pd.DataFrame":
    if criterion not in ("aic", "bic"):
        raise ValueError(f"evidence must be 'aic' or 'bic', not {criterion!r}.")
    for row in fits[~fits["status"].isin(ANSWERS)][:1].itertuples():
        raise ValueError(
            f"The fit of {row.model!r} to participant {row.participant!r} ended {row.status!r}, "
            "and so gives no evidence. Mend it, or leave that participant out."
        )
    if fits[["participant", "model"]].isna().any(axis=None):
        raise ValueError("The table has a row with no participant or no model. Fill it in.")
    if criterion not in fits or fits[criterion].isna().all():
        raise ValueError(f"The table has no {criterion}, which needs fits by gof='nll'.")
    for row in fits[fits.duplicated(["participant", "model"])][:1].itertuples():
        raise ValueError(
            f"The table has two fits of {row.model!r} to participant {row.participant!r}."
        )
    (rows, people), (columns, models) = (
        fits[name].factorize() for name in ("participant", "model")
    )
    values = np.full((len(people), len(models)), np.nan)
    values[rows, columns] = -fits[criterion] / 2
    return type(fits)(values, people.rename("participant"), models)


def of_records(records: Mapping[Any, Record], rule: Rule) -> "pd.DataFrame":
    """Minus each participant's penalised fits to the real data."""
    import pandas as pd

    if isinstance(rule, str) and rule not in ("aic", "bic", "nominal"):
        raise ValueError(
            f"evidence must be 'bic', 'aic', 'nominal' or a penalty for each model, not {rule!r}. "
            "For FIA, give complexity() of each model. For the marginal likelihood, pass a table "
            "of log_evidence() to pbcm.random_effects."
        )
    rows = []
    for record in records.values():
        require_nats(record, "Random-effects selection")
        rows.append(
            -observed_gof(record, "Random-effects selection") - penalties_of(record, rule)[0]
        )
    people = pd.Index(list(records), name="participant", tupleize_cols=False)
    return _checked(pd.DataFrame(rows, people, record.names))
