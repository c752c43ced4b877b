import pytest

from .. import card


@pytest.fixture(autouse=True)
def fresh_card():
    card.reset()
    yield
    card.reset()
