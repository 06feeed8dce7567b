import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def reference_data():
    folder = os.environ.get("CAPPROV_REFERENCE_DATA")
    if not folder:
        pytest.skip("CAPPROV_REFERENCE_DATA is not set")
    return Path(folder).absolute()


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a small random OLMo 3 model and its tokenizer."""
    from support import save_tiny_model

    return save_tiny_model(tmp_path_factory.mktemp("tiny_model"))
