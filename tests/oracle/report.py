"""The table of scores, and the account of failures."""

from collections import defaultdict

from oracle.score import Grade

_PLACES_PER_FUNCTION = 4


def table(scores):
    """`scores` maps (CPU name, trial) to a score."""
    lines = ["| CPU | method | instructions | complete % | wrong % | goal |"]
    lines.append("|---|---|--:|--:|--:|---|")
    for (cpu, trial), score in scores.items():
        verdict = "" if trial.goal is None else "met" if score.meets(trial.goal) else "MISSED"
        complete, wrong = _percent(score, Grade.COMPLETE), _percent(score, Grade.WRONG)
        total = f"{score.grades.total():,}"
        lines.append(f"| {cpu} | {trial.name} | {total} | {complete} | {wrong} | {verdict} |")
    return "\n".join(lines)


def _percent(score, grade):
    """0 and 100 are exact, and never the result of rounding."""
    percent = score.percent(grade)
    return f"{percent:.0f}" if percent in (0, 100) else f"{min(max(percent, 0.001), 99.999):.3f}"


def explanation(score, most_functions):
    """By the function whose caller was lost: wrong stacks first, then the most frequent."""
    groups = defaultdict(list)
    for failure in sorted(score.failures, key=lambda failure: -failure.count):
        groups[failure.grade, failure.function].append(failure)
    totals = {key: sum(failure.count for failure in group) for key, group in groups.items()}
    order = sorted(groups, key=lambda key: (key[0] is not Grade.WRONG, -totals[key]))

    lines = []
    for key in order[:most_functions]:
        lines.append(f"{totals[key]} {key[0]} in {key[1]}, at {len(groups[key])} places")
        for rank, failure in enumerate(groups[key][:_PLACES_PER_FUNCTION]):
            lines.append(f"  {failure.count} x {failure.build} {failure.place}: {failure.outcome}")
            if rank == 0:
                lines.append(f"      true:  {' < '.join(failure.truth)}")
                lines.append(f"      found: {' < '.join(failure.found)}")
    if rest := order[most_functions:]:
        lines.append(f"and {sum(totals[key] for key in rest)} more in {len(rest)} functions")
    return "\n".join(lines)
