import pytest
import vllm

from tests.support import tiny


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    assert vllm.__version__.startswith("0.32.")
    return tiny.save_decoder(tmp_path_factory.mktemp("model"), hidden_size=128, intermediate_size=128, head_dim=32)
