import pytest

from tests.drafts.heads import Eagle3, Mtp, SmallModel, write_target
from tests.drafts.watching import make_drafts_cheap, watch_guesses


@pytest.fixture
def guesses(monkeypatch):
    make_drafts_cheap(monkeypatch)
    return watch_guesses(monkeypatch)


@pytest.fixture(scope="session")
def pairs(tmp_path_factory):
    """name: the target's folder, its speculative_config and the drafter's oracle."""

    def target(family):
        folder = tmp_path_factory.mktemp(family)
        return folder, write_target(folder, family, num_hidden_layers=3)

    (hybrid, model), (latent, other), (plain, moe) = map(
        target, ("qwen3_5_moe_text", "deepseek_v32", "qwen3_moe")
    )
    heads, eagle = (Mtp(model), Mtp(other)), Eagle3(moe)
    return {
        "mtp of a hybrid": (hybrid, heads[0].save(hybrid), heads[0]),
        "mtp with an indexer": (latent, heads[1].save(latent), heads[1]),
        "eagle3": (plain, eagle.save(tmp_path_factory.mktemp("eagle")), eagle),
        "itself": (plain, {"method": "draft_model", "model": plain}, SmallModel(moe)),
        "a hybrid itself": (hybrid, {"model": hybrid}, SmallModel(model)),
    }


@pytest.fixture(params=["mtp of a hybrid", "mtp with an indexer", "eagle3", "itself", "a hybrid itself"])
def pair(pairs, request):
    folder, config, oracle = pairs[request.param]
    return folder, config | {"num_speculative_tokens": 3}, oracle
