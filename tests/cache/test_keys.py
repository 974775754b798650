"""A prefix's key depends on its content and its namespace, and on nothing else."""

import random

from longstride.cache import PagePool, PageTable
from longstride.identity import PrefixKeys
from tests.cache.test_pages import Store

TEXT = random.Random(0).choices(range(1000), k=100)


def test_a_key_does_not_depend_on_what_follows_or_on_what_was_asked_before():
    keys = PrefixKeys("salt")
    for length in random.Random(1).sample(range(101), 101):
        assert keys.at(TEXT, length) == PrefixKeys("salt").at(TEXT[:length], length)


def test_every_slot_and_every_salt_changes_the_key():
    contents = [[*TEXT[:at], -1, *TEXT[at + 1 :]] for at in range(100)] + [TEXT[:end] for end in range(101)]
    contents += [[1, 23], [12, 3], [123]]
    salts = [None, "", "None", "\U0001f600", "\ud83d\ude00"]
    keys = {PrefixKeys(salt).at(content, len(content)) for salt in salts for content in contents}
    assert len(keys) == len(salts) * len(contents)


def test_content_need_not_be_token_ids():
    pool, hits = PagePool(Store(16)), []
    for picture in (1 << 255, 3 << 254, 1 << 255):
        content, table = [*TEXT[:10], *range(picture, picture + 64), 5], PageTable()
        hits.append(pool.open(table, content, 74))
        pool.close(table, content, 75)
    assert hits == [0, 10, 74]
