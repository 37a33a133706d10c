import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from tolerances import rounding
from torch import distributions
from toys import AnySpaces, Match

import rlfleet
from rlfleet import nested
from rlfleet.envs.spaces import describe, image_shape, rebuild
from rlfleet.experience.steps import rows
from rlfleet.models.distributions import distribution_for
from rlfleet.models.image_encoders import ImageEncoder

LIMIT = rounding(operations=1024)  # the widest layer sums about this many terms
SIMPLE = [
    spaces.Discrete(3, start=-1),
    spaces.Discrete(1),
    spaces.Discrete(3, start=2, dtype=np.uint8),
    spaces.MultiDiscrete([2, 4], start=[1, -2]),
    spaces.MultiDiscrete([[2, 3], [4, 2]], dtype=np.int32),
    spaces.MultiBinary(3),
    spaces.MultiBinary([2, 2]),
    spaces.Box(-0.1, 0.3, (2,)),
    spaces.Box(np.array([0, -np.inf, 5]), np.array([np.inf, np.inf, 5]), dtype=np.float64),
    spaces.Box(-1, 1, ()),
    spaces.Box(0, 9, (2, 2), np.int64),
    spaces.Box(0, 255, (3,), np.uint8),
]
IMAGES = [
    spaces.Box(0, 255, (3, 8, 9), np.uint8),
    spaces.Box(0, 1, (10, 10, 4), bool),
    spaces.Box(0, 255, (8, 8), np.uint8),
    spaces.Box(0, 1, (8, 8, 1)),
]
OBSERVATIONS = st.recursive(
    st.sampled_from(SIMPLE + IMAGES),
    lambda inner: (
        st.lists(inner, min_size=1, max_size=3).map(spaces.Tuple)
        | st.dictionaries(st.sampled_from(["z", "a.b", "m"]), inner, min_size=1).map(
            lambda parts: spaces.Dict(list(parts.items()))
        )
    ),
    max_leaves=5,
)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(OBSERVATIONS, st.sampled_from(SIMPLE), st.sampled_from(["IMPALA", "PPO"]), st.booleans())
def test_any_spaces_train_save_and_act(tmp_path_factory, observations, actions, name, normalize):
    path = tmp_path_factory.getbasetemp() / "spaces.pt"
    options = {"workers": 0, "envs_per_worker": 2, "batch_size": 16, "normalize_obs": normalize}
    with getattr(rlfleet, name)(lambda: AnySpaces(observations, actions), **options) as algo:
        algo.training_iteration()
        algo.broadcast()
        steps = algo.to_device(algo.workers.map("sample", [(4,)])[0].steps)
        outputs = algo.network(rows(steps.obs))[0][:8]
        log_probs, _ = algo.network.distribution.evaluate(outputs, rows(steps.actions))
        # The learner, in torch, agrees with the worker, in NumPy.
        torch.testing.assert_close(log_probs, steps.log_probs.ravel(), atol=LIMIT, rtol=LIMIT)
        algo.save(path)
    policy = rlfleet.load_policy(path)
    assert policy.observation_space == observations and policy.action_space == actions
    for explore in (False, True):
        assert actions.contains(policy.act(observations.sample(), explore))


@pytest.mark.parametrize("space", SIMPLE + IMAGES, ids=str)
def test_a_space_survives_being_written_down(space):
    rebuilt = rebuild(describe(space))
    assert rebuilt == space and rebuilt.dtype == space.dtype


@pytest.mark.parametrize(
    ("space", "reference"),
    [
        (spaces.Discrete(4), lambda x: distributions.Categorical(logits=x)),
        (
            spaces.MultiDiscrete([2, 2]),
            lambda x: distributions.Categorical(logits=x.view(-1, 2, 2)),
        ),
        (spaces.MultiBinary(4), lambda x: distributions.Bernoulli(logits=x)),
        (spaces.Box(-1, 1, (2,)), lambda x: distributions.Normal(x[:, :2], x[:, 2:].exp())),
    ],
)
def test_distributions_agree_with_torchs(space, reference):
    outputs = torch.tensor([0.5, -1.0, 0.2, -0.3]).repeat(20_000, 1)
    ours, theirs = distribution_for(space), reference(outputs)
    actions, log_probs = ours.sample(outputs.numpy(), np.random.default_rng(0))
    actions = torch.from_numpy(actions)
    expected = [x.view(len(x), -1).sum(1) for x in (theirs.log_prob(actions), theirs.entropy())]
    torch.testing.assert_close(list(ours.evaluate(outputs, actions)), expected)
    # Only if the samples really follow the distribution is their mean surprise its entropy.
    assert -log_probs.mean() == pytest.approx(expected[1][0].item(), abs=0.03)


@pytest.mark.parametrize("name", ["IMPALA", "PPO"])
@pytest.mark.parametrize(
    ("space", "answers", "scale"),
    [
        (spaces.Discrete(3, start=1), [1, 3], 1e4),
        (spaces.MultiDiscrete([2, 3]), [[0, 2], [1, 0]], 1e-4),
        (spaces.MultiBinary(2), [[0, 1], [1, 0]], 1),
        (spaces.Box(10, 14, (1,)), [[11], [13]], 1),
    ],
)
@pytest.mark.slow
def test_each_kind_of_action_is_learned_at_any_reward_scale(name, space, answers, scale):
    with getattr(rlfleet, name)(lambda: Match(space, answers, scale), workers=0, seed=0) as algo:
        algo.train(max_steps=15_000, progress=False)
        assert algo.evaluate(20)["return_mean"] / scale > -0.3  # ignoring the cue loses 1 or more


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ((4, 84, 84), (4, 84, 84)),
        ((210, 160, 3), (3, 210, 160)),
        ((3, 210, 160), (3, 210, 160)),
        ((10, 10, 10), (10, 10, 10)),
        ((8, 8, 12), (12, 8, 8)),
        ((3, 3, 2), None),
    ],
)
def test_channels_are_found_first_or_last(shape, expected):
    assert image_shape(spaces.Box(0, 255, shape, np.uint8)) == expected


@pytest.mark.parametrize("shape", [(40, 36, 3), (3, 20, 20)])
def test_images_get_convolutions_and_stay_bytes_until_the_network(shape):
    space = spaces.Dict(image=spaces.Box(0, 255, shape, np.uint8), speed=spaces.Box(0, 1, (1,)))
    options = {"workers": 0, "envs_per_worker": 2, "batch_size": 8, "normalize_obs": True}
    with rlfleet.IMPALA(lambda: AnySpaces(space, spaces.Discrete(2)), **options) as algo:
        batch = algo.to_device(algo.next_batch()[1])
        encoder, inputs = algo.network.model.encoders[0], []
        encoder.register_forward_pre_hook(lambda _, x: inputs.append(x[0]))
        algo.loss(batch)
    assert isinstance(encoder, ImageEncoder) and inputs[0].max() == pytest.approx(1)
    assert [leaf.dtype for leaf in nested.leaves(batch.obs)] == [torch.uint8, torch.float32]
