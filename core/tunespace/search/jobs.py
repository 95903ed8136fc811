"""What a builder process is asked to do for any kind of family. Each strategy has further jobs of its own."""

from concurrent.futures import Future

from tunespace.api import Binary, Declined
from tunespace.errors import summary
from tunespace.measure.worker import WorkerError
from tunespace.search.assignment import Assignment
from tunespace.search.bound_family import Candidate, Survey
from tunespace.space.outcomes import Failure, Verdict


def survey(assignment: Assignment) -> Survey:
    """A family offers nothing for a function that the back end cannot compile."""
    bound, workload, backend = assignment.unpack()
    if isinstance(refusal := backend.accepts(workload.func, bound.family.context.target), Declined):
        return Survey(0, True, [Verdict(bound.family.anchor.name, "root", applied=False, reason=refusal.reason)])
    return bound.survey


def draw(assignment: Assignment, seed: int, index: int) -> Candidate | Failure:
    return assignment.bound.draw(seed, index)


def adapt(assignment: Assignment, recipe: str) -> Candidate | Failure:
    return assignment.bound.adapt(recipe)


def build(assignment: Assignment, recipe: str) -> Binary | Failure:
    bound, workload, backend = assignment.unpack()
    family = bound.family
    try:
        lowered = bound.lower(recipe).named(workload.symbol)
    except Exception as error:
        return Failure("build", family.fault(family.anchor, error), family.anchor.name)
    try:
        return backend.build(lowered, family.context)
    except Exception as error:
        return Failure("build", summary(error), family.anchor.name)


def built(future: Future[Binary | Failure], component: str) -> Binary | Failure:
    """The outcome of a `build`, in the parent process. A build that killed its worker is a failure too."""
    try:
        return future.result()
    except WorkerError as error:
        return Failure("timeout" if error.kind == "timeout" else "build", f"building it: {error.reason}", component)
