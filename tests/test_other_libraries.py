"""A setting under another library's name gets ours as its suggestion."""

import pytest

import rlfleet
from rlfleet.cli import main
from rlfleet.cli.arguments import RunOptions
from rlfleet.errors import BadInput
from rlfleet.training.other_libraries import equivalents


@pytest.fixture(params=["keyword", "flag", "toml"])
def refusal(request, tmp_path, capsys):
    """The error for a setting that is given in each of the three ways, with flags as keywords."""

    def refusal(algorithm, name):
        if request.param == "keyword":
            with pytest.raises(BadInput) as error:
                getattr(rlfleet, algorithm)("CartPole-v1", **{name: 1})
            return str(error.value)
        file = tmp_path / "settings.toml"
        file.write_text(f"{name} = 1\n")
        flag = f"--{name.replace('_', '-')}"
        given = [flag, "1"] if request.param == "flag" else ["--config", str(file)]
        assert main(["train", algorithm.lower(), "CartPole-v1", "--no-out", *given]) == 2
        return capsys.readouterr().err.replace("--", "").replace("-", "_")

    return refusal


@pytest.mark.parametrize(
    ("algorithm", "theirs", "ours"),
    [
        ("PPO", "clip_range", "clip"),
        ("IMPALA", "clip_param", "clip"),
        ("PPO", "clip_coef", "clip"),
        ("PPO", "ppo_clip_ratio", "clip"),
        ("PPO", "clip_rnage", "clip"),
        ("PPO", "clip_reward", "clip_rewards"),
        ("PPO", "learning_rate", "lr"),
        ("PPO", "gae_lambda", "lam"),
        ("PPO", "n_steps", "batch_size"),
        ("IMPALA", "n_steps", "fragment_length"),
        ("SAC", "n_steps", "n_step"),
        ("PPO", "ent_coef", "entropy_coef"),
        ("SAC", "ent_coef", "initial_temperature"),
        ("SAC", "buffer_size", "replay_capacity"),
    ],
)
def test_the_suggestion_is_the_setting_with_the_same_meaning(refusal, algorithm, theirs, ours):
    assert f"Did you mean {ours!r}?" in refusal(algorithm, theirs)


@pytest.mark.parametrize(
    ("algorithm", "theirs"),
    [("SAC", "clip_range"), ("PPO", "buffer_size"), ("PPO", "clip_range_vf"), ("SAC", "target_kl")],
)
def test_nothing_is_suggested_where_the_algorithm_has_no_such_setting(refusal, algorithm, theirs):
    message = refusal(algorithm, theirs)
    assert "does not apply here" in message
    assert "Did you mean" not in message


def test_a_suggestion_says_how_the_values_differ(refusal):
    assert "n_steps, times n_envs" in refusal("PPO", "n_steps")


def test_every_row_of_the_table_is_one_of_our_settings():
    configs = [getattr(rlfleet, name).config_class for name in rlfleet.ALGORITHMS]
    settings = {name for options in [RunOptions, *configs] for name in options.fields()}
    assert {one.ours for one in equivalents()} - settings == {None}
