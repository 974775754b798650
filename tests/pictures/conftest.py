from functools import cache

import pytest

from tests.support import vision


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """A function from a family's name to transformers' model and its folder, which tests must not change."""

    @cache
    def save(name):
        model = vision.make(name)
        return model, vision.save(name, model, tmp_path_factory.mktemp("vision"))

    return save
