import pytest

from histo_platform_tests import tiny_encoder


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    """An empty cache of embeddings, and a current folder that is no study."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("HISTO_STUDY", raising=False)
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def tiny_weights(tmp_path_factory):
    return tiny_encoder.write_weights(tmp_path_factory.mktemp("weights") / "tiny.pth")


@pytest.fixture
def tiny(tiny_weights, own_cache):
    """The options that choose the tiny encoder."""
    return "--encoder", f"{tiny_encoder.NAME}={tiny_weights}", "--size", 64
