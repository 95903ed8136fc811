"""Fill in the template. Every name comes from a store, so all of them are escaped."""

from collections import Counter
from collections.abc import Sequence

import jinja2

from tunespace.cli.report import chart
from tunespace.cli.report.stories import TaskStory, failures, total_gains
from tunespace.units import duration

_COLOURS = 8
_MOST_FAILURES = 25
_MOST_CODE = 200_000  # characters of one text


def page(title: str, stories: Sequence[TaskStory]) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("tunespace.cli.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["duration"] = duration
    places: dict[tuple[str, str], list[TaskStory]] = {}
    for story in stories:
        places.setdefault((story.summary.key.target, story.summary.key.device), []).append(story)
    families = sorted({x.name for story in stories for x in story.families})
    return templates.get_template("page.html.j2").render(
        title=title,
        sections=[_section(x) for x in places.values()],
        colours={name: i % _COLOURS for i, name in enumerate(families)},
        frame=chart,
        most_code=_MOST_CODE,
    )


def _section(stories: Sequence[TaskStory]) -> dict[str, object]:
    """The tasks of one target on one device."""
    end = max(x.at for story in stories for x in story.trials)
    scores = [(story, x) for story in stories for x in story.families]
    wins = Counter(x.winner.family for x in stories if x.winner)
    families = [
        {
            "name": name,
            "wins": wins[name],
            "tasks": sum(x.name == name for _, x in scores),
            "trials": sum(x.trials for _, x in scores if x.name == name),
            "failed": sum(x.failed for _, x in scores if x.name == name),
        }
        for name in sorted({x.name for _, x in scores}, key=lambda x: (-wins[x], x))
    ]
    return {
        "target": stories[0].summary.target_name,
        "device": stories[0].summary.key.device,
        "tasks": [(x, chart.chart(x.gains, end, x.points)) for x in stories],
        "total": sum(x.weighted for x in stories),
        "trials": sum(len(x.trials) for x in stories),
        "seconds": end,
        "chart": chart.chart(total_gains(stories), end, stories[0].points if len(stories) == 1 else ()),
        "families": families,
        "failures": failures(stories, _MOST_FAILURES),
    }
