from support.ranks import on_ranks


def test_composer_sees_the_ranks():
    def run():
        from composer.utils import dist

        dist.initialize_dist("cpu")
        return dist.get_global_rank(), dist.get_world_size()

    assert on_ranks(2, run) == [(0, 2), (1, 2)]
