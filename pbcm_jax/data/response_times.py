"""A table's choices and response times, checked."""

from collections.abc import Hashable

import numpy as np

from pbcm_jax.data.columns import Columns

_LONGEST = 60  # Seconds. No speeded decision takes longer, and few take under 60 milliseconds.
_SHORTEST_MEDIAN = 0.03  # Below it, the times are in minutes or were divided twice.


def checked_times(
    columns: Columns, response: Hashable, rt: Hashable, choices: np.ndarray, missing: str
) -> tuple[np.ndarray, np.ndarray]:
    """Choices and times, both NaN where a trial is skipped. One without a response has time 0."""
    times, made = columns.numbers(rt), choices >= 0
    cause = (
        "but choices are coded from 0 with no gap, and -1 is no response. Name them in "
        f"labels={{{response!r}: [...]}}."
    )
    codes = np.unique(choices[made])
    stray = (choices < -1) | (choices % 1 > 0)
    timed, clocked = made & ~np.isnan(times), (choices == -1) & (times > 0)
    varied = len(np.unique(times[clocked])) > 1
    if labels := columns.labels(response):
        # Deadlines may differ, but trials that run out are not the faster ones.
        if varied and timed.any() and 0 not in labels.values():
            stray |= clocked & (times < np.median(times[timed]))
    else:
        # Codes such as 1 and 2, or -1 and 1, would be misread in silence.
        signed = np.any(choices == -1)
        stray |= made & (0 not in codes) & (signed or codes.max(initial=0) > 1)
        stray |= (choices == -1) & varied
        stray |= choices >= max(len(codes), 2)
    columns.refuse(response, stray, cause)
    remedy = "Fill it in, or pass missing='skip' to leave out the rows that have no data."
    columns.refuse(
        rt, made & np.isnan(times) & (missing == "error"), f"so data are missing. {remedy}"
    )
    cause = "but a time must be above 0. Drop such rows or, if no response came, code it as -1."
    columns.refuse(rt, made & (times <= 0), cause)
    cause = (
        f"which is over {_LONGEST} s and looks like milliseconds. Divide by 1000, or drop the row."
    )
    columns.refuse(rt, made & (times > _LONGEST), cause)
    if timed.any() and np.median(times[timed]) < _SHORTEST_MEDIAN:
        cause = "and most times are too short for seconds. Check the column's unit."
        columns.refuse(rt, timed & (times < _SHORTEST_MEDIAN), cause)
    choices = np.where(made & ~timed, np.nan, choices)
    return choices, np.where(choices == -1, 0, np.where(timed, times, np.nan))
