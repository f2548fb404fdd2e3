"""Every finding, in the order in which they run. A later one may use what earlier ones found."""

from typing import Any

from flwr_nmi.findings.behaviour.detector import BEHAVIOUR
from flwr_nmi.findings.calibration import CALIBRATION
from flwr_nmi.findings.checks.replies import REPLIES
from flwr_nmi.findings.checks.run import RUN_CHECKS
from flwr_nmi.findings.cost import COST
from flwr_nmi.findings.evaluations import EVALUATIONS
from flwr_nmi.findings.failures import ATTENDANCE, FAILURES
from flwr_nmi.findings.finding import Finding
from flwr_nmi.findings.groups import DIFFERENCES, GROUPS, PEERS
from flwr_nmi.findings.heterogeneity.finding import HETEROGENEITY
from flwr_nmi.findings.quality import QUALITY
from flwr_nmi.findings.restarts import RESTARTS

FINDINGS: tuple[Finding[Any], ...] = (
    ATTENDANCE,
    REPLIES,
    BEHAVIOUR,
    QUALITY,
    EVALUATIONS,
    RUN_CHECKS,
    FAILURES,
    RESTARTS,
    CALIBRATION,
    GROUPS,
    DIFFERENCES,
    HETEROGENEITY,
    PEERS,
    COST,
)
