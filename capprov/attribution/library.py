"""The parts of Bergson that we use, imported without its takeover of the root logger."""

import logging

_root = logging.getLogger()
_handlers, _level = _root.handlers[:], _root.level
_root.handlers.clear()  # or Bergson's basicConfig(force=True) closes them
try:
    from bergson import GradientCollector, GradientProcessor, IndexConfig, expand_moe
    from bergson.collector.collector import create_module_projection_matrix, fwd_bwd_factory
    from bergson.data import pad_and_tensor
    from bergson.hessians.inversion import invert_psd_matrix
    from bergson.utils.math import compute_lambda
finally:
    _root.handlers[:] = _handlers
    _root.setLevel(_level)
