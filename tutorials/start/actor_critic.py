r"""
Actor-critic methods and GAE
============================

How can an agent judge an action without waiting to see how the whole episode turns out? We learn a
value function, use it to estimate advantages, and find out how far it can be trusted.

.. objectives::

   - Compute a discounted return and a temporal-difference (TD) error.
   - Implement generalised advantage estimation (GAE), and explain what its λ trades.
   - Recognise the failure that comes from relying on an untrained critic.
   - Train an actor-critic with neural networks on CartPole.

.. prerequisites::

   You need the policy gradient, baselines, bias and variance from :lesson:`policy_gradients`.
   Everything here runs in one process.

.. diagram:: The actor chooses actions. The critic only predicts the rewards that will follow.
   :alt: The actor plays episodes. The critic learns their values. Rewards and values give
      advantages, which tell the actor which actions to make more probable.

   *Actor: the policy | . | Episodes
   Advantages: better than expected? | . | Critic: the value function

   Actor -> Episodes: plays
   Episodes -> Critic: rewards
   Critic -> Advantages: values
   Advantages --> Actor: gradient
"""

# %%
# Value functions
# ---------------
# The previous lesson weighted each action's score function (the gradient of its log-probability) by
# :math:`G_t - b(x_t)`, the reward-to-go minus a baseline for the state :math:`x_t`. That estimate
# is unbiased, but :math:`G_t` depends on every random action until the end of the episode. In an
# episode of 1,000 steps, the effect of one action is buried under the noise of the other 999. In
# this lesson, we accept a little bias in exchange for much less noise.
#
# The first tool is the **discount factor** :math:`\gamma`, a number between 0 and 1. A reward that
# arrives :math:`k` steps later is multiplied by :math:`\gamma^k`, which gives the **discounted
# return**:
#
# .. math:: G_t = r_t + \gamma\, r_{t+1} + \gamma^2 r_{t+2} + \dots
#
# With rewards of 1, 0 and 2, and :math:`\gamma = 0.9`, the first step's return is
# :math:`1 + 0 + 0.81 \times 2 = 2.62`. Rewards more than about :math:`1 / (1 - \gamma)` steps away
# count for little, so :math:`\gamma = 0.99` looks roughly 100 steps ahead.
#
# The second tool is the **value function** :math:`V^\pi(x)`, the expected return from state
# :math:`x` when the agent follows policy :math:`\pi`. The **action-value function**
# :math:`Q^\pi(x, a)` is the same expectation when the first action is fixed to be :math:`a`. Their
# difference, :math:`Q^\pi(x, a) - V^\pi(x)`, is the **advantage** of that action. It says how much
# better the action is than the policy's average, so it is the weight that we want on the score
# function.
#
# An **actor-critic** method learns two things at once: the policy, called the **actor**, and an
# estimate :math:`V` of its value function, called the **critic**.
#
# We start with the fruit tree from the previous lesson. A state is the day and the tree's height,
# from 0 to 3. Each day for ten days, you either water the tree or pick its fruit. Watering makes
# the tree taller. Picking earns 1, 2, 5 or 12, depending on the height, and resets the height to 0.
# The episodes are short, so we use :math:`\gamma = 1`. As before, ``TRUE`` holds the exact values
# of the uniform policy, and ``ROUGH`` is an imperfect critic in which the differences in value
# between heights are half their true size.

# fold: Imports
import itertools

import gymnasium
import matplotlib.pyplot as plt
import numpy as np
import torch
from torch import nn
from torch.testing import assert_close

import rlfleet
from rlfleet.testing import exercise, expect

rlfleet.plots.use_style()
torch.set_num_threads(1)

# %%

# fold: The fruit tree and its exact gradient, from the previous lesson
DAYS, UNIFORM = 10, torch.zeros(4).double()
FRUIT, TALLER = torch.tensor([1.0, 2, 5, 12]).double(), torch.tensor([1, 2, 3, 3])


def true_values(theta):
    """[DAYS + 1, 4]: the value of each height on each day."""
    water, days = theta.sigmoid(), [torch.zeros(4).double()]
    for _ in range(DAYS):
        tomorrow = days[-1]
        days.append(water * tomorrow[TALLER] + (1 - water) * (FRUIT + tomorrow[0]))
    return torch.stack(days[::-1])


EXACT = torch.func.grad(lambda theta: true_values(theta)[0, 0])(UNIFORM)


def rollout(choose, count):
    """Play ``count`` episodes, in which ``choose(day, heights)`` gives the actions."""
    heights, actions = [torch.zeros(count, dtype=torch.long)], []
    for day in range(DAYS):
        actions.append(choose(day, heights[-1]))
        heights.append(TALLER[heights[-1]] * actions[-1])
    heights, actions = torch.stack(heights), torch.stack(actions)
    return {"heights": heights, "actions": actions, "rewards": FRUIT[heights[:-1]] * (1 - actions)}


def log_probs_of(theta, episodes):
    logits = theta[episodes["heights"][:-1]]
    return nn.functional.logsigmoid(torch.where(episodes["actions"] == 1, logits, -logits))


def estimate(theta, episodes, advantages):
    """Estimate the policy gradient. ``advantages`` is [T, B]."""
    theta = theta.clone().requires_grad_()
    (advantages * log_probs_of(theta, episodes)).sum(0).mean().backward()
    return theta.grad


def sample(theta, count):
    return rollout(lambda day, heights: theta[heights].sigmoid().bernoulli().long(), count)


TRUE = true_values(UNIFORM)
ROUGH = (TRUE + TRUE.mean(1, keepdim=True)) / 2
PLANS = torch.tensor(list(itertools.product([0, 1], repeat=DAYS))).T
EVERY = rollout(lambda day, heights: PLANS[day], 2**DAYS)
SCORES = (EVERY["actions"] - 0.5)[..., None] * torch.eye(4).double()[EVERY["heights"][:-1]]


def bias_and_variance(advantages):
    """Measure the estimate from one episode, given the advantages of every trajectory."""
    gradients = (advantages[..., None] * SCORES).sum(0)
    return float((gradients.mean(0) - EXACT).norm()), float(gradients.var(0, correction=0).sum())


# %%
# The TD error
# ------------
# A return is the next reward plus the discounted return from the next state. Taking expectations
# gives the **Bellman equation**:
#
# .. math:: V^\pi(x_t) = \mathbb{E} \big[ r_t + \gamma\, V^\pi(x_{t+1}) \big]
#
# So we do not have to wait for the end of the episode. We can observe one real reward, and let the
# critic predict the rest. Using one estimate to build another in this way is called
# **bootstrapping**. The difference between the prediction after a step and the prediction before it
# is the **temporal-difference (TD) error**:
#
# .. math:: \delta_t = r_t + \gamma\, V(x_{t+1}) - V(x_t)
#
# For example, under the uniform policy, a tree of height 2 on the ninth day has a value of 5.75. On
# the last day, a tree of height 3 has a value of 6 (a 50% chance of picking 12), and a tree of
# height 0 has a value of 0.5. On the ninth day, watering therefore gives
# :math:`\delta = 0 + 6 - 5.75 = 0.25`, and picking gives :math:`\delta = 5 + 0.5 - 5.75 = -0.25`.
# The TD error says that watering is slightly better, without waiting to see the last day.
#
# If the critic is exact, the expected TD error of an action *is* its advantage. The TD error has a
# low variance, because it involves only one step. However, it relies on the critic. An error in
# :math:`V(x_t)` adds no bias, because that term is a baseline: it is the same for every action. The
# next state does depend on the action, so an error in :math:`V(x_{t+1})` can favour the wrong
# action and bias the policy gradient.
#
# Generalised advantage estimation
# --------------------------------
# We now have two extreme ways to estimate an advantage. The TD error uses one real reward. The
# Monte Carlo estimate :math:`G_t - V(x_t)`, from the previous lesson, uses every reward until the
# episode ends. Between them lies the **n-step** estimate, which uses :math:`n` real rewards and
# then bootstraps. It equals a discounted sum of :math:`n` TD errors, because each intermediate
# value is added by one error and subtracted by the next. For :math:`n = 2`:
#
# .. math:: \delta_t + \gamma\, \delta_{t+1} = r_t + \gamma\, r_{t+1} + \gamma^2\, V(x_{t+2}) -
#    V(x_t)
#
# **Generalised advantage estimation** (GAE) does not stop at a fixed :math:`n`. It adds up all the
# later TD errors, and gives the one :math:`k` steps ahead a weight of :math:`(\gamma \lambda)^k`,
# where :math:`\lambda` is a hyperparameter between 0 and 1:
#
# .. math:: A_t = \sum_{k \ge 0} (\gamma \lambda)^k\, \delta_{t+k} = \delta_t + \gamma \lambda\,
#    A_{t+1}

# fold: Plot the weights that GAE gives to later TD errors
# alt: The weight of a TD error against how many steps ahead it is. For lambda 0, only the first has
#   any weight. For 0.7 and 0.95 the weights decay, quickly and slowly. For 1 they are all 1.
# thumbnail
fig, ax = plt.subplots()
ahead = np.arange(21)
for lam, marker in (0, "o"), (0.7, "s"), (0.95, "^"), (1, "v"):
    ax.plot(ahead, lam**ahead, marker=marker, markersize=4, lw=1, label=f"λ = {lam}")
ax.set(xlabel="steps ahead, k", ylabel="weight of the TD error (γ = 1)", xticks=ahead[::5])
fig.legend(loc="outside upper center", ncols=4)
plt.show()

# %%
# With :math:`\lambda = 0`, only the first TD error counts, and we rely on the critic for everything
# after one step. With :math:`\lambda = 1`, the weights are just :math:`\gamma^k` (all 1 in the
# plot), the intermediate values cancel, and we are back at :math:`G_t - V(x_t)`. In between, real
# rewards matter for about :math:`1 / (1 - \gamma\lambda)` steps, and the critic supplies the rest.
#
# The recursive form, :math:`A_t = \delta_t + \gamma\lambda A_{t+1}`, lets us compute every
# advantage in one loop from the last step to the first. Suppose that an episode has TD errors of 1,
# −2 and 4, and that :math:`\gamma\lambda = 0.5`. Then :math:`A_2 = 4`,
# :math:`A_1 = -2 + 0.5 \times 4 = 0`, and :math:`A_0 = 1 + 0.5 \times 0 = 1`. In the code, ``T`` is
# the number of steps and ``B`` is the number of episodes.


def gae(rewards, values, next_values, done, gamma, lam):
    """All tensors are [T, B]. ``done`` marks the last step of an episode."""
    td_errors = rewards + gamma * next_values - values
    advantages, later = torch.empty_like(td_errors), 0
    for t in reversed(range(len(td_errors))):
        advantages[t] = later = td_errors[t] + gamma * lam * later * ~done[t]
    return advantages


def tree_advantages(episodes, critic, lam):
    """``critic`` is a table [DAYS + 1, 4], with a value for each day and height."""
    values, rewards = critic.gather(1, episodes["heights"]), episodes["rewards"]
    done = (torch.arange(DAYS) == DAYS - 1)[:, None].expand_as(rewards)
    return gae(rewards, values[:-1], values[1:], done, gamma=1, lam=lam)


# %%
# The bias-variance trade-off
# ---------------------------
# As in the previous lesson, we can list every trajectory of the tree, and compute the exact bias
# and variance of the gradient estimate from one episode. The table shows both for the rough critic.
# The gradient is a vector, so we report the norm of its bias and the sum of its components'
# variances.

# fold: Measure the bias and variance for each λ, and check both extremes
reward_to_go = EVERY["rewards"].flip(0).cumsum(0).flip(0)
monte_carlo = reward_to_go - ROUGH.gather(1, EVERY["heights"])[:-1]
assert_close(tree_advantages(EVERY, ROUGH, lam=1), monte_carlo)
assert bias_and_variance(tree_advantages(EVERY, TRUE, lam=0))[0] < 1e-9  # an exact critic

LAMBDAS = np.linspace(0, 1, 11)
measured = np.array([bias_and_variance(tree_advantages(EVERY, ROUGH, lam)) for lam in LAMBDAS])
biases, variances = measured.T
print("  λ   bias  variance")
for lam, (bias, variance) in zip(LAMBDAS[::2], measured[::2], strict=True):
    print(f"{lam:.1f} {bias:6.2f} {variance:9.1f}")
assert (np.diff(biases) < 0).all() and variances[-1] > 2 * variances[0]

# %%
# As :math:`\lambda` rises, the bias falls to zero, and the variance ends several times higher than
# it began. This is the **bias-variance trade-off**. The best compromise depends on the batch size
# :math:`N`, because averaging over episodes reduces only the variance:
#
# .. math:: \text{mean squared error} = \text{bias}^2 + \text{variance} / N

# fold: Plot the error of the gradient for three batch sizes
# alt: The error of the gradient against lambda, for batches of 1, 8 and 64 episodes. A dot marks
#   the lowest point of each curve. It moves towards 1 as the batch grows.
fig, ax = plt.subplots()
best = []
for count in 1, 8, 64:
    errors = np.sqrt(biases**2 + variances / count) / float(EXACT.norm())
    best.append(errors.argmin())
    ax.plot(LAMBDAS, errors, marker="o", markevery=[best[-1]], label=f"batch of {count}")
ax.set(xlabel="λ", ylabel="RMS error / norm of the gradient", ylim=(0, None))
fig.legend(loc="outside upper center", ncols=3)
plt.show()

assert best[0] < best[1] < best[2]

# %%
# The plot shows the root mean squared (RMS) error, divided by the norm of the exact gradient. A dot
# marks the best :math:`\lambda` for each batch size. A larger batch averages away more variance, so
# its best :math:`\lambda` is closer to 1. A common default is 0.95.
#
# The failure: trusting an untrained critic
# -----------------------------------------
# So far the critic was given. In real training it starts out knowing nothing, and learns at the
# same time as the actor. The critic is trained towards a **value target**, :math:`V(x_t) + A_t`,
# which is its own prediction corrected by the rewards that followed. With :math:`\lambda = 1`, this
# target is simply the return :math:`G_t`. Our critic starts as a table of zeros, and each visit to
# a state moves that state's entry 20% of the way to its target.
#
# The actor's parameters, ``theta``, are the logits of watering at each of the four heights. The
# folded helper ``sample`` plays episodes, and ``estimate`` computes the policy gradient from their
# advantages.


def train_tree(lam, seed, updates=60):
    """Return the exact expected return after each update."""
    torch.manual_seed(seed)
    theta, critic, curve = UNIFORM, torch.zeros_like(TRUE), []
    for _ in range(updates):
        episodes = sample(theta, 4)
        advantages = tree_advantages(episodes, critic, lam)
        theta = theta + 0.1 * estimate(theta, episodes, advantages)
        critic[:-1].scatter_add_(1, episodes["heights"][:-1], 0.2 * advantages)
        curve.append(float(true_values(theta)[0, 0]))
    return curve


curves = {lam: np.array([train_tree(lam, seed) for seed in range(6)]) for lam in (0, 0.7, 1)}

# %%
# .. predict::
#
#    With :math:`\lambda = 0`, the gradient has a much lower variance than with :math:`\lambda = 1`.
#    The uniform policy earns about 13, picking every day earns 10, and the best parameters earn 24.
#    Where does training with :math:`\lambda = 0` end?
#
#    .. answer::
#
#       It ends at 10, which is worse than where it began. Work out what the TD error is when every
#       value is zero.

# fold: Plot six seeds for each λ
# alt: Expected return against updates for six seeds at each of three values of lambda. With lambda
#   0, every seed falls to 10. With 0.7 and 1, every seed rises to nearly 24.
fig, ax = plt.subplots()
for number, (lam, runs) in enumerate(curves.items()):
    ax.plot(runs.T, color=f"C{number}", lw=1, alpha=0.8)[0].set_label(f"λ = {lam}")
ax.set(xlabel="updates", ylabel="expected return")
fig.legend(loc="outside upper center", ncols=3)
plt.show()

assert curves[0][:, -1].max() < 11
assert min(curves[0.7][:, -1].min(), curves[1][:, -1].min()) > 22

# %%
# With :math:`\lambda = 0`, the curves are smooth and the seeds agree, but they all go down. Noise
# would make the seeds disagree, so this points to bias. To confirm it, we compute the *expected*
# gradient estimate when the critic is all zeros, by averaging over all trajectories (``EVERY``),
# and compare it with the exact gradient (``EXACT``).


def expected_gradient(lam):
    untrained = torch.zeros_like(TRUE)
    return estimate(UNIFORM, EVERY, tree_advantages(EVERY, untrained, lam))


print("exact:  ", EXACT.numpy().round(2))
for lam in curves:
    print(f"λ = {lam:.1f}:", expected_gradient(lam).numpy().round(2))
assert (expected_gradient(0) < 0).all()

# %%
# Each component is the gradient for the logit of watering at one height. With :math:`\lambda = 0`,
# all four are negative, which means "water less at every height". When all values are zero, the TD
# error is just the immediate reward, so picking always looks better than watering. The actor stops
# watering before the critic has learned what a tall tree is worth. After that, the critic sees
# almost no tall trees, and cannot correct itself.
#
# The fix is a higher :math:`\lambda`, which gives earlier actions credit for later rewards even
# while the critic is still wrong. With :math:`\lambda = 1`, the expected gradient is exact for any
# critic. With :math:`\lambda = 0.7`, the gradient is still biased at first, but the actor keeps
# watering for long enough that the critic can learn. In these ten-step episodes, the lower variance
# of :math:`\lambda = 0.7` does not make up for that early bias. GAE pays off in episodes of
# hundreds of steps, where the return is much noisier. It also helps to give the critic a higher
# learning rate than the actor, as we do below.
#
# The test that keeps it fixed
# ----------------------------
# Every run begins with an untrained critic, so test the estimator with one. Its expected gradient
# must point uphill, which means that its dot product with the exact gradient is positive.


def points_uphill(lam):
    return expected_gradient(lam) @ EXACT > 0


assert points_uphill(0.7) and points_uphill(1)
assert not points_uphill(0)

# %%
# An actor-critic on CartPole
# ---------------------------
# CartPole's states are continuous, so we replace the actor's and the critic's tables by small
# neural networks. The actor outputs a logit for each action, and the critic outputs one value. The
# folded function ``play`` runs eight episodes side by side, for at most 200 steps. The episodes end
# at different times, so ``play`` also returns a mask, ``valid``, which is false for the padding
# steps after an episode has ended.

# fold: The networks, and a function that plays eight episodes
GAMMA, LAM, EPISODES, LIMIT = 0.98, 0.95, 8, 200
TYPICAL = np.float32([2, 1, 0.1, 1])  # typical sizes of the four observations


def network(outputs):
    return nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, outputs))


@torch.no_grad()
def play(actor, rng):
    envs = gymnasium.make_vec("CartPole-v1", EPISODES, max_episode_steps=LIMIT)
    obs, valid, rows = envs.reset(seed=int(rng.integers(2**31)))[0], np.ones(EPISODES, bool), []
    while valid.any():
        right = actor(torch.from_numpy(obs / TYPICAL)).softmax(1)[:, 1].numpy()
        actions = (rng.random(EPISODES) < right).astype(int)
        next_obs, rewards, terminated, truncated, _ = envs.step(actions)
        rows.append(
            (obs / TYPICAL, actions, rewards, next_obs / TYPICAL, terminated, truncated, valid)
        )
        obs, valid = next_obs, valid & ~(terminated | truncated)
    return [torch.from_numpy(np.array(column)) for column in zip(*rows, strict=True)]


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


# %%
# An episode can end in two ways, which need different next values in the TD error. If the pole fell
# or the cart left the track, the episode **terminated**. No more rewards are possible, so the next
# value is 0. If the episode only reached the time limit, it was **truncated**. The pole was still
# up and more rewards could have followed, so we bootstrap from the critic as usual.
#
# We also use two scaling steps that are not part of GAE itself. The first is our own choice.
# CartPole gives a reward of 1 per step, so values can reach :math:`1 / (1 - \gamma)`. Multiplying
# the rewards by :math:`1 - \gamma` keeps the values between 0 and 1, a range that a small network
# learns quickly. The second, **advantage normalisation**, is common practice. It gives each batch's
# advantages a mean of 0 and a standard deviation of 1, so that the policy gradient does not depend
# on the scale of the rewards.


@torch.no_grad()
def prepare(critic, obs, actions, rewards, next_obs, terminated, truncated, valid):
    """Return observations, actions, advantages and value targets, with one row for each step."""
    rewards, done = rewards * (1 - GAMMA), terminated | truncated
    values, next_values = critic(obs)[..., 0], critic(next_obs)[..., 0]
    advantages = gae(rewards, values, next_values * ~terminated, done, GAMMA, LAM)
    targets = values + advantages

    inputs = rewards, values, next_values, terminated, truncated
    assert_close((targets, advantages), rlfleet.gae(*inputs, gamma=GAMMA, lam=LAM))

    advantages = advantages[valid]
    advantages = (advantages - advantages.mean()) / advantages.std()
    return obs[valid], actions[valid], advantages, targets[valid]


# %%
# The assertion checks every batch against the package's :func:`rlfleet.gae`. Now we need two
# losses. The **value loss** is the mean squared error between the critic's values and their
# targets. The **policy loss** is the negative mean of the advantage times the log-probability, so
# that minimising it follows the policy gradient. The helper ``descend`` takes one gradient step on
# a loss.


def train_cartpole(seed, batches=20):
    """Return the mean return of each batch."""
    torch.manual_seed(seed)
    actor, critic, rng, curve = network(2), network(1), np.random.default_rng(seed), []
    actor_optimizer = torch.optim.Adam(actor.parameters(), lr=0.005, fused=True)
    critic_optimizer = torch.optim.Adam(critic.parameters(), lr=0.03, fused=True)
    for _ in range(batches):
        obs, actions, advantages, targets = prepare(critic, *play(actor, rng))
        for _ in range(5):
            descend(critic_optimizer, (critic(obs)[:, 0] - targets).square().mean())
        log_probs = actor(obs).log_softmax(1).gather(1, actions[:, None])[:, 0]
        descend(actor_optimizer, -(advantages * log_probs).mean())
        curve.append(len(obs) / EPISODES)  # every step has a reward of 1
    return curve


returns = np.array([train_cartpole(seed) for seed in range(4)])

# %%

# fold: Plot the four runs
# alt: Mean return against batches for four seeds on CartPole. The lines are noisy, and rise from
#   about 20.
fig, ax = plt.subplots()
ax.plot(returns.T, color="C0", lw=1.2, alpha=0.8)
ax.set(xlabel="batches", ylabel="mean return", xticks=range(0, 20, 5), ylim=(0, None))
plt.show()
assert returns[:, -3:].mean() > 1.5 * returns[:, :3].mean()

# %%
# Each line is one seed. The agent learns, but slowly, because the actor takes only one small
# gradient step on each batch before the batch is thrown away. This algorithm is essentially
# **advantage actor-critic** (A2C). The next lesson gets much more out of the same batches.
#
# Recap
# -----
# - The **critic** estimates the value function, which is the expected discounted return from a
#   state.
# - The **TD error** estimates an advantage from one reward by **bootstrapping**. Its variance is
#   low, but it can be biased when the critic is wrong.
# - **GAE** sums TD errors with weights :math:`(\gamma\lambda)^k`. A low :math:`\lambda` relies on
#   the critic, and a high :math:`\lambda` relies on the observed rewards.
# - Bootstrap after a truncated episode, but not after a terminated one.
#
# Questions
# ---------
# .. question::
#
#    The critic gives :math:`V(x_t) = 10` and :math:`V(x_{t+1}) = 8`. The reward is 1, and
#    :math:`\gamma = 0.9`. What is the TD error? What is it if the step terminated the episode?
#
#    .. answer::
#
#       It is :math:`1 + 0.9 \times 8 - 10 = -1.8`. After a termination, the next value is 0, so it
#       is :math:`1 - 10 = -9`.
#
# .. question::
#
#    GAE's weights depend only on the product :math:`\gamma\lambda`. Why are there two
#    hyperparameters?
#
#    .. hint:: Look at where else the discount factor appears.
#
#    .. answer::
#
#       :math:`\gamma` also appears in the TD error, and defines the value function. Lowering it
#       makes the agent care less about distant rewards, even with an exact critic. Lowering
#       :math:`\lambda` adds no bias if the critic is exact.
#
# Exercises
# ---------
# .. exercise:: The n-step advantage
#    :difficulty: easy
#    :minutes: 5
#
#    Write ``n_step_advantage(rewards, values, gamma, n)``, the advantage of step 0 from :math:`n`
#    real rewards and one bootstrap. ``rewards`` has the shape ``[T]``, ``values`` has the shape
#    ``[T + 1]``, and :math:`n \le T`. No episode ends.


@exercise
def check_n_step(n_step_advantage):
    rewards, values = torch.tensor([1.0, 4, 8]), torch.tensor([3.0, 2, 12, 16])
    for gamma, n, expected in (0.5, 1, -1.0), (0.5, 2, 3.0), (0.5, 3, 4.0), (1.0, 2, 14.0):
        given = {"rewards": rewards, "values": values, "gamma": gamma, "n": n}
        hint = "Discount n rewards, add values[n] discounted n times, and subtract values[0]."
        found = n_step_advantage(rewards.clone(), values.clone(), gamma, n)
        expect(found, expected, given=given, hint=hint)


# %%


def n_step_advantage(rewards, values, gamma, n):
    raise NotImplementedError


check_n_step(n_step_advantage)

# %%
# .. solution::


def n_step_advantage(rewards, values, gamma, n):
    return sum(gamma**k * rewards[k] for k in range(n)) + gamma**n * values[n] - values[0]


check_n_step(n_step_advantage)

# wrong: returns the target, does not discount, or ignores n
check_n_step.assert_rejects(lambda r, v, gamma, n: n_step_advantage(r, v, gamma, n) + v[0])
check_n_step.assert_rejects(lambda r, v, gamma, n: n_step_advantage(r, v, 1, n))
check_n_step.assert_rejects(lambda r, v, gamma, n: n_step_advantage(r, v, gamma, len(r)))

# %%
# .. exercise:: GAE as an average of n-step advantages
#    :difficulty: hard
#    :minutes: 15
#
#    GAE can also be written as a weighted average of the n-step advantages, for :math:`n` from 1 to
#    :math:`T`. Write ``mixture(lam, length)``, which returns the list of those :math:`T` weights,
#    where ``length`` is :math:`T`. They add up to 1.
#
#    .. hint:: The TD error :math:`k` steps ahead is part of every n-step advantage with
#       :math:`n > k`. The weights of those n-step advantages must therefore add up to
#       :math:`\lambda^k`.


@exercise
def check_mixture(mixture):
    for lam, length in (0.5, 3), (0.9, 5), (0.0, 3), (1.0, 3):
        weights, given = mixture(lam, length), {"lam": lam, "length": length}
        hint = "Return one weight for each n from 1 to T."
        expect(weights, f"{length} weights", ok=len(weights) == length, given=given, hint=hint)
        for k in range(length):
            total = float(sum(weights[k:]))
            wanted = f"weights for n > {k} that add up to {lam**k:g}"
            hint = f"Yours add up to {total:g}. The last n takes all the weight that is left."
            expect(weights, wanted, ok=abs(total - lam**k) < 1e-5, given=given, hint=hint)


# %%


def mixture(lam, length):
    raise NotImplementedError


check_mixture(mixture)

# %%
# .. solution::
#
#    The weight of the n-step advantage is :math:`\lambda^{n-1} - \lambda^n`. The longest one stands
#    in for all the longer ones that the data cannot provide, so it gets :math:`\lambda^{T-1}`.


def mixture(lam, length):
    return [(1 - lam) * lam ** (n - 1) for n in range(1, length)] + [lam ** (length - 1)]


check_mixture(mixture)

# wrong: forgets the remainder, or gives the weights of the TD errors
check_mixture.assert_rejects(lambda lam, length: [(1 - lam) * lam**k for k in range(length)])
check_mixture.assert_rejects(lambda lam, length: [lam**k for k in range(length)])

# %%
# Further reading
# ---------------
# - Schulman et al. (2015), `High-Dimensional Continuous Control Using Generalized Advantage
#   Estimation <https://arxiv.org/abs/1506.02438>`_, introduces GAE.
# - Next, :lesson:`ppo` takes many gradient steps on each batch. :lesson:`episode_boundaries` covers
#   termination and truncation in detail.
