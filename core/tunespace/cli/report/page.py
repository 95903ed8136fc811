"""Fill in the template. Every name comes from a store, so all of them are escaped."""

from collections import Counter
from collections.abc import Sequence

import jinja2

from tunespace.cli.report import chart
from tunespace.cli.report.stories import TaskStory, failures, total_gains
from tunespace.units import counted, duration, rate

_COLOURS = 8
_MOST_FAILURES = 25
_MOST_TENSORS = 6  # in the table of tasks; a task's own section lists them all
_MOST_CODE = 200_000  # characters of one text


def page(title: str, stories: Sequence[TaskStory]) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("tunespace.cli.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"counted": counted, "duration": duration, "rate": rate}
    places: dict[tuple[str, str], list[TaskStory]] = {}
    for story in stories:
        places.setdefault((story.summary.key.target, story.summary.key.device), []).append(story)
    families = sorted({family.name for story in stories for family in story.families})
    return templates.get_template("page.html.j2").render(
        title=title,
        sections=[_section(place) for place in places.values()],
        colours={name: i % _COLOURS for i, name in enumerate(families)},
        frame=chart,
        most_code=_MOST_CODE,
        most_tensors=_MOST_TENSORS,
    )


def _section(stories: Sequence[TaskStory]) -> dict[str, object]:
    """The tasks of one target on one device."""
    end = max(trial.at for story in stories for trial in story.trials)
    scores = [(story, family) for story in stories for family in story.families]
    wins = Counter(story.winner.family for story in stories if story.winner)
    rooflines = [story.roofline for story in stories if story.roofline]
    families = [
        {
            "name": name,
            "wins": wins[name],
            "tasks": sum(score.name == name for _, score in scores),
            "trials": sum(score.trials for _, score in scores if score.name == name),
            "failed": sum(score.failed for _, score in scores if score.name == name),
        }
        for name in sorted({score.name for _, score in scores}, key=lambda family: (-wins[family], family))
    ]
    return {
        "target": stories[0].summary.target_name,
        "device": stories[0].summary.key.device,
        "tasks": [(story, chart.chart(story.gains, end, story.points)) for story in stories],
        "total": sum(story.weighted for story in stories),
        "gap": sum(story.gap or 0 for story in stories),
        "peaks": {roofline.work.dtype: roofline.peak for roofline in rooflines},
        "is_over_peak": any(roofline.share > 1 for roofline in rooflines),
        "lacks_peak": any(story.winner and not story.roofline for story in stories),
        "trials": sum(len(story.trials) for story in stories),
        "seconds": end,
        "chart": chart.chart(total_gains(stories), end, stories[0].points if len(stories) == 1 else ()),
        "families": families,
        "failures": failures(stories, _MOST_FAILURES),
    }
