"""One HTML page about a store. It has no script and loads nothing, so it can be mailed."""

from tunespace.report.page import page
from tunespace.report.stories import TaskStory, Trial

__all__ = ["TaskStory", "Trial", "page"]
