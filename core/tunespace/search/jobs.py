"""What a builder process is asked to do for any kind of family. Each strategy has further jobs of its own."""

from concurrent.futures import Future

from tunespace.api import Binary, Declined
from tunespace.errors import located, summary, traceback_of
from tunespace.measure.worker import WorkerError
from tunespace.search.assignment import Assignment
from tunespace.search.bound_family import Candidate, Survey
from tunespace.space.outcomes import Failure, FailureKind, Verdict


def survey(assignment: Assignment) -> Survey:
    """A family offers nothing for a function that the back end cannot compile."""
    bound = assignment.bound
    if isinstance(refusal := assignment.backend.accepts(bound.func, bound.family.context.target), Declined):
        return Survey(0, True, [Verdict(bound.family.anchor.name, "root", applied=False, reason=refusal.reason)])
    return bound.survey


def draw(assignment: Assignment, seed: int, index: int) -> Candidate | Failure:
    return assignment.bound.draw(seed, index)


def adapt(assignment: Assignment, recipe: str) -> Candidate | Failure:
    return assignment.bound.adapt(recipe)


def build(assignment: Assignment, recipe: str) -> Binary | Failure:
    bound, family = assignment.bound, assignment.bound.family
    try:
        lowered = bound.lower(recipe).named(assignment.workload.symbol)
    except Exception as error:
        return Failure("build", family.fault(family.anchor, error), family.anchor.name, traceback_of(error))
    try:
        return assignment.backend.build(lowered, family.context)
    except Exception as error:
        is_a_tools = isinstance(error, RuntimeError)  # a compiler's message is of more use than Python's frames
        reason, details = (summary(error), str(error)) if is_a_tools else (located(error), traceback_of(error))
        return Failure("build", reason, family.anchor.name, details)


def built(future: Future[Binary | Failure], component: str) -> Binary | Failure:
    """The outcome of a `build`, in the parent process. A build that killed its worker is a failure too."""
    try:
        return future.result()
    except WorkerError as error:
        kind: FailureKind = "timeout" if error.kind == "timeout" else "build"
        return Failure(kind, f"building it: {error.reason}", component, error.details)
