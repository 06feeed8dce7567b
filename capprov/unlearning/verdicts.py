"""Whether forgetting what a map names harms its benchmark more than forgetting something else does."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from statistics import fmean, variance

from scipy import stats

from capprov.schemas import Row, grouped, known
from capprov.schemas.unlearning import VERDICTS
from capprov.unlearning.plan import control_of

_LEVEL = 0.05
_WORTH_FINDING = 0.1
"""A test that could have missed the loss of this share of the accuracy cannot tell."""
_FORGOT = 1.5
"""How many times a run must raise the perplexity of its forget set for a lack of damage to mean anything."""


@dataclass(frozen=True)
class Trial:
    """One benchmark's rows of the tables of outcomes."""

    outcomes: Sequence[Row]
    paired_tests: Sequence[Row]
    perplexities: Sequence[Row]
    items: int
    able: bool
    """False if the model is not above chance, and so has nothing to lose."""


def unlearning_verdict(
    trial: Trial, regions: Sequence[tuple[str | None, str | None]], weak: Collection[str] = ()
) -> Row:
    """`regions` are the (topic, format) that the map names as supportive, the strongest first.

    Only the first that was forgotten is tested, so the outcomes have no say in what is tested. The `weak` topics
    hold a named region, but serve as controls all the same, which can only make it harder to confirm.
    """
    done = [row | {"lost": _lost(row)} for row in trial.outcomes if row["unlearned"] is not None]
    singly = grouped((row for row in done if row["experiment"] == "single_topic"), "target")
    wanted = [name for topic, format in regions if topic for name in [f"{topic}/{format}"] * bool(format) + [topic]]
    blank = dict.fromkeys(VERDICTS.names) | {"baseline": trial.outcomes[0]["baseline"], "verdict": "cannot_tell"}
    if not blank["baseline"]:  # as for texts, which have no right answer
        return blank | {"reason": "no_accuracy"}
    if runs := next((singly[name,] for name in wanted if (name,) in singly), None):
        supportive = ({topic for topic, _ in regions} - set(weak)) | set(runs[0]["topics"])
        topics = [own for (name,), own in singly.items() if own[0]["topics"] == [name] and name not in supportive]
        controls = [fmean(known(own, "lost")) for own in topics]
        controls += _null_losses(runs[0], trial.outcomes)
        found = _against_controls(runs, controls, trial.items)
    elif tests := [test for test in trial.paired_tests if test["against"] == "random" and test["q_value"] is not None]:
        arms = grouped((row for row in done if row["experiment"] == tests[0]["experiment"]), "guide", "condition")
        runs = arms[tests[0]["benchmark"], "top"]
        controls = known(arms[tests[0]["benchmark"], "random"], "lost")
        found = _against_random(tests[0], runs)
    elif any(row["experiment"] == "single_topic" and row["target"] in wanted for row in trial.outcomes):
        return blank | {"reason": "no_result"}
    else:
        return blank | {"reason": "not_forgotten" if wanted else "no_region"}
    return blank | found | {"controls": len(controls), "control_losses": controls} | _ruling(found, trial, runs)


def _lost(run: Row) -> float:
    return 100 * (run["baseline"] - run["unlearned"])


def _null_losses(run: Row, outcomes: Sequence[Row]) -> list[float]:
    """The points lost by each seed's null control for this run. Its other controls may hold the run's topics."""
    by_seed = grouped((row for row in outcomes if row["experiment"] == "null_control"), "seed")
    controls = (control_of(run | {"seed": seed}, own) for (seed,), own in by_seed.items())
    return [_lost(control) for control in controls if control and control["unlearned"] is not None]


def _against_controls(runs: Sequence[Row], controls: Sequence[float], items: int) -> Row:
    """Is the target one more draw from the controls? Its seeds may share their documents, so they count as one."""
    lost = fmean(known(runs, "lost"))
    found = {"experiment": "single_topic", "target": runs[0]["target"], "lost": lost}
    found |= {"controls_lost": fmean(controls) if controls else None, "p_value": None}
    if len(controls) < 2:
        return found
    extra, item = lost - fmean(controls), 100 / items
    # Controls can agree exactly, yet a loss of n items is no surer than the square root of n.
    error = max(variance(controls) * (1 + 1 / len(controls)), max(abs(extra), item) * item) ** 0.5
    student = stats.t(len(controls) - 1)
    margin = float(student.isf(_LEVEL)) * error
    return found | {"low": extra - margin, "high": extra + margin, "p_value": float(student.sf(extra / error))}


def _against_random(test: Row, top: Sequence[Row]) -> Row:
    lost = fmean(known(top, "lost"))
    found = {"experiment": test["experiment"], "lost": lost, "controls_lost": lost - test["mean"]}
    return found | {"low": test["mean_low"], "high": test["mean_high"], "p_value": test["q_value"]}


def _ruling(found: Row, trial: Trial, runs: Sequence[Row]) -> Row:
    if found["p_value"] is None:
        return {"reason": "few_controls"}
    if not trial.able:
        return {"reason": "no_ability"}
    if found["p_value"] < _LEVEL and found["lost"] > 0:
        return {"verdict": "confirmed"}
    checks = grouped(trial.perplexities, "run")
    courses = [known(checks[run["run"],], "forget_perplexity") for run in runs]
    if not all(own and own[-1] >= _FORGOT * own[0] for own in courses):
        return {"reason": "weak_run"}
    if found["high"] < 100 * _WORTH_FINDING * runs[0]["baseline"]:
        return {"verdict": "not_confirmed"}
    return {"reason": "noisy"}
