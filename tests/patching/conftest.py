import pytest


@pytest.fixture
def by_id():
    return lambda study: {
        one.id: one for one in study.examples[study.examples["skipped"].isna()].itertuples()
    }
