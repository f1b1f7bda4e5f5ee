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
_PERSON = r"(participant|subject|subj|sub|person|pp|id)s?[ _.-]?"
_LABELS = re.compile(rf"({_PERSON}|index[ _.]?)(id|nr|no)?|unnamed.*")
_MODELS = re.compile(r"models?([ _.]?name)?")
_NUMBERED = re.compile(r".*\d\W*")
_IDS = re.compile(rf"({_PERSON}|s|p|vp)?\d+")
_SUMMARIES = re.compile(r"(grand |group )?(totals?|sum|mean|average|median|all|overall)\W*")
_CRITERIA = re.compile(r"(?<![a-z])[ab]ic(?![a-z])", re.IGNORECASE)


def as_log_evidence(given: Any, evidence: str | None = None) -> "pd.DataFrame":
    """From a table of participants by models that holds this `evidence`, or from `fit_group`'s."""
    import pandas as pd

    if not (isinstance(given, pd.DataFrame | Mapping) or np.ndim(given) == 2):
        raise TypeError(
            "log_evidence must be a table with a row for each participant, and a column for each "
            "model."
        )
    if not (evidence is None or isinstance(evidence, str) and evidence in ("log", "bic", "aic")):
        raise ValueError(f"evidence must be 'log', 'bic' or 'aic', not {evidence!r}.")
    table = pd.DataFrame(given)
    if {"participant", "model", "status"} <= set(table.columns):
        return _checked(_from_fits(table, evidence or "bic"))
    table = _upright(table)
    numbers = table.map(_number)
    _refuse_descriptions(numbers)
    _refuse_summaries(numbers)
    if evidence is None:
        _refuse_criteria(numbers)
    return _checked(table, 1 if evidence in (None, "log") else -1 / 2)


def _reads(pattern: re.Pattern[str], *labels: Any) -> bool:
    return all(pattern.fullmatch(str(label).strip().lower()) for label in labels)


def _upright(table: "pd.DataFrame") -> "pd.DataFrame":
    """With a row for each participant, if the axes' names tell. A likely slip is an error."""
    import pandas as pd

    rows, columns = table.index, table.columns
    if _reads(_MODELS, rows.name) or _reads(_LABELS, columns.name):
        return table.T
    if _reads(_LABELS, rows.name) or _reads(_MODELS, columns.name) or len(rows) < 2:
        return table
    wide, numbered = len(columns) > len(rows), _reads(_NUMBERED, *rows)
    if isinstance(rows, pd.RangeIndex) and isinstance(columns, pd.RangeIndex):
        # People mostly differ more in how well they are fitted than models do.
        values = table.map(_number).replace([-np.inf, np.inf], np.nan)
        by_column, by_row = (values.mean(axis=axis).std() for axis in (0, 1))
        turned = wide and (len(columns) > 3 * len(rows) or by_column > 3 * by_row)
    elif numbered:
        turned = wide and not _reads(_IDS, *rows)
    else:
        turned = wide or _reads(_IDS, *columns)
    if turned:
        raise ValueError(
            f"log_evidence seems to be transposed: its {len(columns):,} columns, such as "
            f"{columns[0]!r}, would be the models, and its {len(rows):,} rows the participants. "
            "Give pd.DataFrame(table).T or, if that is what they are, name the rows with "
            "rename_axis('participant')."
        )
    return table


def _refuse_descriptions(numbers: "pd.DataFrame") -> None:
    # Evidences are whole numbers only in made-up tables, and then all are.
    whole = (numbers % 1 == 0).all() & (numbers > 0).any()
    telling = (numbers % 1 > 0).any(axis=None) and len(numbers) > 2
    for name, is_whole in whole.items():
        if _reads(_LABELS, name) or is_whole and telling:
            raise ValueError(
                f"Column {name!r} of log_evidence seems to describe the participants, and not to "
                f"be a model. Use table.set_index({name!r}), or drop or rename it."
            )


def _refuse_summaries(numbers: "pd.DataFrame") -> None:
    """Margins, known by their label or, at the foot of the table, by their values."""
    found = [("Row", who) for who in numbers.index if _reads(_SUMMARIES, who)]
    # A model may well be called "average" or "sum".
    found += [("Column", name) for name in numbers if str(name).lower() in ("total", "all")]
    values = numbers.to_numpy(float)
    if len(values) > 3 and np.isfinite(values).all() and np.any(values % 1):
        others, last = values[:-1], values[-1]
        # A sum of one sign lies far beyond any participant, so it is known even when rounded.
        rounding = 1e-3 if np.all(others < 0) or np.all(others > 0) else 1e-12
        is_sum = np.allclose(last, others.sum(axis=0), rounding, 0)
        is_mean = np.allclose(last, others.mean(axis=0), 1e-12, 0)
        if (is_sum or is_mean) and not np.isclose(others, last, 1e-12, 0).all(axis=1).any():
            found.append(("Row", numbers.index[-1]))
    for kind, label in found[:1]:
        raise ValueError(
            f"{kind} {label!r} of log_evidence seems to be a total or a mean of the others, and "
            f"would count as one more {'participant' if kind == 'Row' else 'model'}. Drop it."
        )


def _refuse_criteria(numbers: "pd.DataFrame") -> None:
    positive = numbers > 0
    named = any(_CRITERIA.search(str(name)) and own.any() for name, own in positive.items())
    # A pivot of `fit_group`'s table has these axes, and for continuous data often negative BICs.
    pivoted = (numbers.index.name, numbers.columns.name) == ("participant", "model")
    if named or pivoted or positive.any(axis=None) and not (numbers < 0).any(axis=None):
        raise ValueError(
            "log_evidence may hold a criterion where lower is better, whatever its signs. "
            "Say what it holds, with evidence='bic' or 'aic' for the criterion itself, or 'log' "
            "for log evidences, such as minus half of it."
        )


def _checked(table: "pd.DataFrame", scale: float = 1) -> "pd.DataFrame":
    """As log evidences, which are `scale` times its values."""
    if not (1 <= len(table) <= MOST_PARTICIPANTS and 2 <= table.shape[1] <= MOST_MODELS):
        raise ValueError(
            f"log_evidence has {len(table):,} rows and {table.shape[1]:,} columns. Give a row for "
            f"each of 1 to {MOST_PARTICIPANTS:,} participants, and a column for each of 2 to "
            f"{MOST_MODELS} models."
        )
    for kind, labels in ("model", table.columns), ("participant", table.index):
        for label in labels[labels.duplicated()][:1]:
            raise ValueError(f"log_evidence has the {kind} {label!r} twice.")
    numbers = scale * table.map(_number)
    for row, column in np.argwhere(~(numbers < np.inf))[:1]:
        raise ValueError(
            f"log_evidence holds {table.iat[row, column]!r} for participant {table.index[row]!r} "
            f"and model {table.columns[column]!r}. Give a number, or {-scale * np.inf} where the "
            "data are impossible. Refit a failed fit, or leave that participant out."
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
    if criterion == "log":
        raise ValueError("fit_group's table holds no log evidence. Use evidence='bic' or 'aic'.")
    for row in fits[~fits["status"].isin(ANSWERS)][:1].itertuples():
        raise ValueError(
            f"The fit of {row.model!r} to participant {row.participant!r} ended {row.status!r}, "
            "and so gives no evidence. Mend it, or leave that participant out."
        )
    if fits[["participant", "model"]].isna().any(axis=None):
        raise ValueError("The table has a row with no participant or no model. Fill it in.")
    if criterion == "bic" and {"aic", "bic"} <= set(fits.columns):
        for who in fits["participant"][fits["bic"].isna() & fits["aic"].notna()][:1]:
            raise ValueError(
                f"The table has no BIC for participant {who!r}, as the models do not know the "
                "number of trials N, or disagree on it. Give it with ExternalModel(n_trials=...) "
                "or an n_trials() method of your distribution, or use evidence='aic'."
            )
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
