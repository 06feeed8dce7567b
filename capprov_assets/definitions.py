"""What `workspace.yaml` loads: the study that CAPPROV_STUDY names, on the store at CAPPROV_ROOT."""

from capprov_assets.graph import build_definitions
from capprov_resources import deployed_study

defs = build_definitions(deployed_study(offline=True))
