"""The unlearning stages.

Runs that take their topics from the single-topic outcomes cannot be planned until those exist, so with
`rank_topics_by: damage` they form a second round: `followup_plan` and `followup_runs`.
"""

from capprov.graph.stage import Stage
from capprov.stages.unlearning.baseline import HeldOutItems, UnlearningBaseline
from capprov.stages.unlearning.outcomes import UnlearningOutcomes
from capprov.stages.unlearning.plans import FollowupPlan, UnlearningPlan
from capprov.stages.unlearning.runs import FollowupRuns, UnlearningRuns

STAGES: list[Stage] = [
    HeldOutItems(),
    UnlearningPlan(),
    UnlearningBaseline(),
    UnlearningRuns(),
    FollowupPlan(),
    FollowupRuns(),
    UnlearningOutcomes(),
]
