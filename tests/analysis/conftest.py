import pytest
from analysis.simulation import simulate


@pytest.fixture(scope="session")
def planted():
    return simulate("planted")
