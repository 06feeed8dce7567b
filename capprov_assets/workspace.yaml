# Loads the study that CAPPROV_STUDY names (default: the built-in example) on the store at CAPPROV_ROOT.
load_from:
  - python_module:
      module_name: capprov_assets.definitions
      location_name: capprov
