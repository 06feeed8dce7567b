"""The study file: one validated description of a corpus, a model and its benchmarks."""

from capprov.study.loading import load_study
from capprov.study.study import Study
