"""What `workspace.yaml` loads: the study that CAPPROV_STUDY names, on the store at CAPPROV_ROOT."""

import os

from capprov.stages import DEFAULT_ROOT
from capprov_assets.graph import build_definitions
from capprov_resources import StoreResource, StudyResource

_store = StoreResource(root=os.environ.get("CAPPROV_ROOT") or DEFAULT_ROOT)
defs = build_definitions(StudyResource(path=os.environ.get("CAPPROV_STUDY") or None, store=_store))
