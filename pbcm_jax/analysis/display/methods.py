"""A paragraph for the methods section of a paper."""

import numpy as np

from pbcm_jax.analysis.audit import audit
from pbcm_jax.analysis.bounds import kind_of
from pbcm_jax.analysis.display.report import (
    free_parameters,
    measure_name,
    priors_in_words,
    ranks_in_words,
    source_in_words,
)
from pbcm_jax.analysis.records.record import Record
from pbcm_jax.analysis.totals import is_biased
from pbcm_jax.outcome import Status

_EXTERNAL = {"log_prob": "L-BFGS-B with a Nelder-Mead fallback", "fit": "its own program"}
_SHAPES = {"Ordered": " and non-decreasing", "Simplex": " and summing to 1"}
_RANDOM_EFFECTS = (
    "The models' frequencies in the population were estimated by random-effects model selection "
    "(Stephan et al., 2009), with minus half of each participant's BIC as the log evidence and a "
    "Dirichlet prior with a count of 1 for each model. The posterior was sampled by Markov chain "
    "Monte Carlo, and exceedance probabilities were protected by the Bayesian omnibus risk "
    "(Rigoux et al., 2014)."
)


def methods(record: Record, *, random_effects: bool = False) -> str:
    """See `Result.methods`. A group's report may also hold `random_effects`."""
    sentences = [*_procedure(record), *_decisions(record), *[_RANDOM_EFFECTS] * random_effects]
    return " ".join([*sentences, *_fits(record), _software(record)])


def _listed(items: list[str]) -> str:
    return " and ".join([", ".join(items[:-1]), items[-1]] if len(items) > 1 else items)


def _model(record: Record, i: int) -> str:
    name, people = record.names[i], record.settings.get("participants", 1)
    if record.n_params is None:
        return name
    count = free_parameters(record, name) / people
    text = f"{count:g} free parameter{'s' * (count != 1)}"
    ranges = [
        f"{key} in [{_bound(lower, '-inf')}, {_bound(upper, 'inf')}]"
        + _SHAPES.get(kind_of(record, name, key) or "", "")
        if lower is None or lower != upper
        else f"{key} = {_bound(lower, '')}"
        for key, (lower, upper) in record.settings.get("bounds", {}).get(name, {}).items()
    ]
    return f"{name} ({text}{': ' * bool(ranges)}{', '.join(ranges)})"


def _bound(values: object, infinite: str) -> str:
    words = [infinite if x is None else f"{x:g}" for x in np.ravel(np.array(values, object))]
    return words[0] if len(set(words)) == 1 else f"({', '.join(words)})"


def _procedure(record: Record) -> list[str]:
    settings, m = record.settings, len(record.replicates)
    kind, people = settings.get("kind"), settings.get("participants")
    models = _listed([_model(record, i) for i in range(len(record.names))])
    if len(record.names) == 1:
        sentences = [f"We assessed the recovery of the parameters of {models} by simulation."]
    else:
        variant = f"data-{kind} " if kind in ("informed", "uninformed") else ""
        landscaping = ", also known as landscaping (Pitt & Navarro, 2005)" * (kind == "uninformed")
        sentences = [
            f"We compared {models} by the {variant}parametric bootstrap cross-fitting method "
            f"(Wagenmakers, Ratcliff, Gomez & Iverson, 2004){landscaping}."
        ]
    whose = f" for each of {people:,} participants" if people else ""
    each, every = ("each model", "every model") if len(record.names) > 1 else ("it", "it")
    # Older results, which lack "n_free", took an external model's number of values for its N.
    guessed = "n_free" not in settings and set(record.names) <= set(settings.get("external", ()))
    known = record.n_trials and not (people or guessed)
    size = f" of {record.n_trials:,.0f} observations" if known else ""
    measure = f" by minimising the {measure_name(record)}" if "gof" in settings else ""
    sentences.append(
        f"We simulated {m:,} data sets{size} from {each}{whose}, and fitted {every} to each data "
        f"set{measure}."
    )
    sentences += [*source_in_words(record), *_by_rmsd(record), *priors_in_words(record)]
    return sentences + ranks_in_words(record)


def _by_rmsd(record: Record) -> list[str]:
    if record.settings.get("kind") != "informed" or record.observation is None:
        return []
    group = record.settings.get("participants", 1) > 1
    whose, there = ("Some participants'", " for them") if group else ("The real", "")
    return [
        f"{whose} data were impossible under {name}, so{there} the fits that it generated from "
        "minimised the RMSD instead."
        for name in record.names
        if record.observation.fits[name].status == Status.IMPOSSIBLE
        and free_parameters(record, name)
    ]


def _decisions(record: Record) -> list[str]:
    seen, settings = record.observation, record.settings
    if seen is None or len(record.names) < 2:
        return []
    sentences = [
        "A model's p-value is (c + 1)/(m + 1), where c of its m data sets favour its rival at "
        "least as much as the observed data do."
    ]
    if settings.get("kind") == "informed" and len(set(record.n_params or ())) > 1:
        sentences.append("A model that contains its rival was never rejected in favour of it.")
    if len(record.names) > 2 or settings.get("participants", 1) > 1:
        sentences.append("No correction was made for the number of tests.")
    if seen.deviance:
        statistic = "deviance from the saturated model" if settings["gof"] == "nll" else "fit"
        each = "Each participant's adequacy" if settings.get("participants", 1) > 1 else "Adequacy"
        sentences.append(
            f"{each} is the same tail probability for a model's {statistic}, among data sets "
            "simulated from it as fitted."
        )
    if is_biased(record) and record.double_gof is None:
        sentences.append("Participants were tested one by one, and their summed fits were not.")
    elif is_biased(record):
        sentences.append(
            f"For the group, fits were summed over participants and ranked among "
            f"{len(record.replicates):,} sums for data simulated from everyone's estimates. That "
            "distribution was shifted by the difference between its mean and the mean of a second "
            "round, simulated from the refits, to remove the bias of generating from estimates, "
            "and widened by a normal error with half that shift as its standard deviation."
        )
        sentences += [
            "Each participant contributed the simulated data sets whose fits lay on the same "
            "bounds and ties as their real fit or, where under an eighth did, the nearest eighth, "
            "adjusted by regression."
        ] * ((settings.get("same_faces") or 1) < 1)
    return sentences


def _fits(record: Record) -> list[str]:
    found = audit(record)
    counts = f"Of {found.fits * len(record.names):,} fits, {sum(found.failed.values()):,} failed"
    if record.double_gof is not None:
        counts += ", not counting the further rounds for the group"
    if found.external:
        return [f"The fits were made by another program. {counts}."]
    first_order = record.settings.get("solver", "").startswith("ProjectedGradient")
    external = {
        n: how for n, how in record.settings.get("external", {}).items() if n in record.names
    }
    own = [name for name in record.settings.get("fitters", ()) if name in record.names]
    starts = [f"{count} for {name}" for name, count in found.starts.items() if name not in own]
    effort = f"; the most starts per fit were {_listed(starts)}" if starts else ""
    search = f"a projected {'gradient' if first_order else 'Newton'} method"
    searched = [name for name in record.names if name not in (*external, *own)]
    ways = [search + f" for {_listed(searched)}" * bool(external or own)] if searched else []
    ways += [f"{_EXTERNAL[how]} for {name}" for name, how in external.items()]
    ways += [f"the model's own estimator for {_listed(own)}"] if own else []
    sentences = [f"Fits used {_listed(ways)}{effort}."]
    if own:
        sentences.append(f"Where such an estimate was not admissible, {search} took its place.")
    sentences += [
        f"The outcome probabilities of {name} were approximated by a neural network, trained on "
        f"simulated trials; against fresh simulation, the root mean square error of its fits was "
        f"at most {max(errors.values()):.2g}."
        for name, errors in found.approximation.items()
    ]
    sentences.append(f"{counts}.")
    if audited := sum(found.audited.values()):
        sentences.append(
            f"Of {audited:,} that were repeated with a far wider search, "
            f"{sum(found.missed.values()):,} improved."
        )
    return sentences


def _software(record: Record) -> str:
    settings = record.settings
    if "versions" not in settings:
        return "The analysis used pbcm_jax."
    versions, details = settings["versions"], []
    if "precision" in settings:
        details.append(f"in {settings['precision']}")
    if len(key := settings.get("key", ())) == 2:
        details.append(f"with random seed {key[0] * 2**32 + key[1]}")
    elif key:
        details.append(f"with random key {key}")
    software = f"pbcm_jax {versions['pbcm_jax']} and JAX {versions['jax']}"
    return ", ".join([f"Computations used {software}", *details]) + "."
