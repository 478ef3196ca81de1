from ascend_llm.lookahead.pool import NgramPool


def pool_of(capacity, *tails):
    pool = NgramPool(capacity)
    for tail in tails:
        pool.insert(0, tail)
    return pool


def test_the_oldest_tail_makes_room():
    assert pool_of(2, (1,), (2,), (3,)).lookup(0) == ((2,), (3,))


def test_a_repeat_becomes_the_newest_and_evicts_nothing():
    assert pool_of(3, (1,), (2,), (3,), (2,)).lookup(0) == ((1,), (3,), (2,))


def test_keys_do_not_share_their_room():
    pool = pool_of(1, (1,))
    pool.insert(5, (2,))
    assert [pool.lookup(key) for key in (0, 5, 6)] == [((1,),), ((2,),), ()]


def test_a_lookup_is_not_changed_by_later_inserts():
    pool = pool_of(1, (1,))
    found = pool.lookup(0)
    pool.insert(0, (2,))
    assert found == ((1,),)


def test_nothing_is_kept_without_room_or_without_a_tail():
    assert pool_of(0, (1,), (2,)).lookup(0) == ()
    assert pool_of(2, ()).lookup(0) == ()
