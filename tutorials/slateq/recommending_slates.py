r"""
Recommending slates
===================

A recommender shows several items at once, so how can it learn a value for each of its billions of
possible actions? SlateQ learns a value for each item instead, and combines those values to choose
the items that keep a user engaged in the long term.

We implement SlateQ's three parts: a model of the user's choice, an optimiser that builds the best
set of items, and a Q-learning update. Along the way we make a mistake that silently turns the agent
into one that does little more than maximise clicks. Then we compare our result with
:class:`rlfleet.SlateQ` and with the paper.

.. objectives::

   - Decompose the value of a slate into choice probabilities and item values.
   - Find the best slate without enumerating all slates, and explain why top-k can miss it.
   - Learn item values from logged data with Q-learning.
   - Diagnose a value function whose predictions are far below the returns that it earns.

.. prerequisites::

   You should know what a discounted return, a value function and a TD error are, from
   :lesson:`actor_critic`. We introduce Q-learning here. :lesson:`five_minutes` shows how to train
   with the package.

.. diagram:: Two small models learn from the user's responses. An optimiser combines their outputs.
   :alt: The user's clicks train a choice model, and watch time trains the item values. Both feed a
      slate optimiser, which sends a slate back to the user.

   Choice model: what will be clicked? | . | Item values: what is a click worth?
   . | *Slate optimiser | .
   . | User | .

   Choice model -> Slate optimiser: odds
   Item values -> Slate optimiser: values
   Slate optimiser -> User: slate
   User --> Choice model: clicks
   User --> Item values: watch time
"""

# %%
# The recommender
# ---------------
# Our environment simulates a video site, with the rules of the interest-evolution environment in
# Google's RecSim. An episode is one user's **session**. At each environment step there are 10 new
# **candidates**, each belonging to one of 20 topics. The action is to show 3 of them, and that set
# is called a **slate**. The user clicks one item or none, and prefers the topics that they have
# more interest in. The reward for a click is its watch time, which is 4, or whatever time the user
# has left if that is less.
#
# Two things are hidden from the agent. First, the user has a time budget of 200, and leaves when it
# runs out. Watching an item spends its watch time from the budget, and ignoring a slate spends a
# little too. Second, each topic has a quality. A high-quality item refunds some of the time spent
# on it, and a low-quality item costs extra time. The item that is most likely to be clicked now is
# therefore not always the one that leads to the most watch time.

# fold: Imports and set-up
import itertools
import math
import tempfile

import gymnasium
import matplotlib.pyplot as plt
import numpy as np
import torch
from torch import nn

import rlfleet
from rlfleet.algorithms.slateq import slates
from rlfleet.envs.interest_evolution import TOPIC_QUALITY
from rlfleet.nested import map_leaves

rlfleet.plots.use_style()
COLORS = rlfleet.plots.COLORS
torch.set_num_threads(1)

# %%
# An observation is a dict of dicts. It holds the user's interest in each topic, a one-hot topic for
# each candidate, and the user's response to each item of the previous slate. ``map_leaves`` applies
# a function to every array in such a nested structure.

ENV, SLATE, SEEDS = "rlfleet/InterestEvolution-v0", 3, [0, 1, 2]

observation, _ = gymnasium.make(ENV).reset(seed=0)
for part, shapes in map_leaves(np.shape, observation).items():
    print(f"{part:>10}: {shapes}")

# %%
# Too many slates
# ---------------
# **Q-learning** learns the **action value** :math:`Q(x, A)`, which is the expected discounted
# return if we take action :math:`A` in state :math:`x` and act optimally afterwards. It needs a
# value for every action, and it takes a maximum over all of them, both to act and to learn. Here an
# action is a slate, so the action space is **combinatorial**. These are the numbers of slates, even
# if we ignore the order of the items:

for candidates, size in [(10, 3), (50, 2), (100, 5), (1000, 10)]:
    print(f"{size:>2} of {candidates:>4} candidates: {math.comb(candidates, size):>31,} slates")

# %%
# At the larger sizes, almost no slate is ever tried, and the maximum cannot be computed by
# enumeration. SlateQ (Ie et al., 2019) makes the problem tractable with two assumptions:
#
# 1. The user clicks *at most one* item of a slate.
# 2. The reward and the next state depend on the slate *only through that choice*, and not on the
#    items that the user passed over.
#
# A slate then matters only through the probability that it gives to each choice, and its value is
#
# .. math:: Q(x, A) = \sum_i P(i \mid x, A) \, q(x, i).
#
# The sum runs over the user's possible choices :math:`i`. :math:`P(i \mid x, A)` is the probability
# of choice :math:`i`, and the **item value** :math:`q(x, i)` is the expected discounted return that
# follows it. This equation is the **SlateQ decomposition**. For example, if the user has three
# possible choices, with probabilities 0.5, 0.25 and 0.25 and values 104, 108 and 100, the slate is
# worth 52 + 27 + 25 = 104.
#
# We now need one value for each candidate, instead of one for each slate. Three tasks remain: to
# learn :math:`P`, to find the best :math:`A`, and to learn :math:`q`.
#
# A log to learn from
# -------------------
# Real recommenders often learn from a log of what an earlier policy did, which is called **offline
# RL**. We do the same. The candidates arrive in random order, so always showing the first three is
# a random policy. ``features`` extracts the inputs of our models from a batch of observations.


def features(observations):
    topics = torch.tensor(observations["candidates"]["topics"].argmax(-1))  # [users, candidates]
    interests = torch.tensor(observations["user"]["interests"])  # [users, topics]
    response = map_leaves(lambda x: torch.tensor(x).float(), observations["response"])
    # Whether the user clicked on the last slate, and how much of that item they watched.
    last = torch.stack([response["click"].sum(1), response["watch_time"].sum(1) / 4], 1)
    return {"topic": topics, "interest": interests.gather(1, topics), "last": last}


# %%
# We collect one log for each of three seeds. Each row is a **transition**: the state, the click,
# the reward, the next state, and a flag, ``left``, that is true if the user left and so ended the
# episode.

# fold: Collect a log from 1,000 simulated users at a time


def rows(log, index):
    return map_leaves(lambda column: column[index], log)


def collect_log(seed, users=1000, steps=300):
    envs = gymnasium.make_vec(ENV, users)
    state, left, log = features(envs.reset(seed=seed)[0]), torch.zeros(users, dtype=bool), []
    for _ in range(steps):
        observations, reward, terminated, _, _ = envs.step(np.tile(range(SLATE), (users, 1)))
        step = {"reward": reward, "left": terminated, "click": observations["response"]["click"]}
        step = map_leaves(torch.tensor, step) | {"state": state, "next": features(observations)}
        log.append(rows(step, ~left))  # after a user leaves, the next step only resets
        state, left = step["next"], step["left"]
    return map_leaves(lambda *columns: torch.cat(columns), *log)


logs = [collect_log(seed) for seed in SEEDS]
print(f"One log has {len(logs[0]['reward']):,} transitions and {logs[0]['left'].sum():,} sessions.")

# %%
# The choice model
# ----------------
# A **choice model** predicts which item the user will click. We give each item its **odds**
# :math:`w_i`, the ratio of the probability that it is clicked to the probability that nothing is.
# The probability of a click on item :math:`i` of slate :math:`A` is then
#
# .. math:: P(i \mid x, A) = \frac{w_i}{1 + \sum_{j \in A} w_j},
#
# where the 1 stands for the **no-click outcome**, in which the user clicks nothing. For example,
# two items with odds 2 and 1 are clicked with probabilities 2/4 and 1/4, and the no-click outcome
# has probability 1/4.
#
# This is the **multinomial logit** model. It is a softmax over the logits :math:`\log w_i` and one
# extra logit of 0, so we can train it as a classifier, with the cross-entropy loss. Our network has
# one input, the user's interest in the item's topic.


def fit_choice(log, updates=150):
    net = nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 1))
    optimizer = torch.optim.Adam(net.parameters(), lr=0.03)
    for _ in range(updates):
        index = torch.randint(len(log["click"]), (1024,))
        logits = net(log["state"]["interest"][index, :SLATE, None])[..., 0]
        log_total = torch.log1p(logits.exp().sum(1))
        loss = (log_total - (logits * log["click"][index]).sum(1)).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    net.requires_grad_(False)
    return lambda interest: net(interest[..., None])[..., 0].exp()


torch.manual_seed(0)
choice_models = [fit_choice(log) for log in logs]

# %%

# fold: Plot the learned odds against the simulator's, and check them
# alt: Odds of a click against interest. Three learned curves follow the simulator's straight
#   line from 0 to 1.
interest = torch.linspace(-1, 1, 41)
fig, ax = plt.subplots(figsize=(6.4, 3))
for odds_of in choice_models:
    (learned,) = ax.plot(interest, odds_of(interest), color=COLORS["blue"], linewidth=1.2)
    assert (odds_of(interest) - (interest + 1) / 2).abs().mean() < 0.15
(true,) = ax.plot(interest, (interest + 1) / 2, "--", color=COLORS["grey"])
ax.legend([learned, true], ["learned, one line for each seed", "the simulator's rule"])
ax.set(xlabel="interest in the item's topic", ylabel="odds against no click")
plt.show()

# %%
# The dashed line shows the simulator's true odds. The learned curves do not match it exactly, but
# each model has recovered its upward trend and approximate size from clicks alone.
#
# The slate optimiser
# -------------------
# Given the odds and the item values, which slate is best? To keep this section simple, suppose that
# the no-click outcome has a value of 0. The decomposition then becomes
#
# .. math:: Q(x, A) = \frac{\sum_{i \in A} w_i \, q_i}{1 + \sum_{i \in A} w_i},
#
# where :math:`q_i` is short for :math:`q(x, i)`.


def slate_value(odds, values, slate):
    """`odds` and `values` are [..., candidates], and `slate` holds [..., size] indices."""
    shown = odds.gather(-1, slate)
    return (shown * values.gather(-1, slate)).sum(-1) / (1 + shown.sum(-1))


# %%
# The simplest optimiser is **top-k**, which shows the :math:`k` items with the largest :math:`w_i
# q_i`.
#
# .. predict::
#
#    A clickbait video has odds 4 and value 5. A lecture and a concert each have odds 1 and value
#    10. We can show two of them. Which does top-k choose, and is that the best slate?
#
#    .. answer::
#
#       The scores are 20, 10 and 10, so top-k includes the clickbait. That slate is worth
#       (20 + 10) / 6 = 5. The lecture and the concert together are worth 20 / 3, which is more.

names = np.array(["clickbait", "lecture", "concert"])
odds, values = torch.tensor([4.0, 1.0, 1.0]), torch.tensor([5.0, 10.0, 10.0])
pairs = torch.tensor(list(itertools.combinations(range(3), 2)))
for pair in pairs:
    print(f"{' + '.join(names[pair]):>19}: {slate_value(odds, values, pair):.2f}")

top_k = (odds * values).topk(2).indices
print("top-k shows", " + ".join(names[top_k]))
assert slate_value(odds, values, top_k) < slate_value(odds, values, torch.tensor([1, 2]))

# %%
# Top-k ranks the clickbait first, but the best slate leaves it out. The items compete for one
# click, and the clickbait takes clicks away from items that are worth twice as much.
#
# We can find the best slate exactly without enumerating slates. Take any number :math:`v`, and
# multiply both sides of :math:`Q(x, A) > v` by the denominator, :math:`1 + \sum_{i \in A} w_i`.
# Then move the terms that contain :math:`w_i` to the left. This shows that a slate is worth more
# than :math:`v` exactly when
#
# .. math:: \sum_{i \in A} w_i \, (q_i - v) > v.
#
# The left side has one independent term for each item, so we maximise it by taking the :math:`k`
# items with the largest terms. Set :math:`v` to the value of the best slate so far, choose those
# items, and repeat. If the new slate is no better, no better slate exists. This is **Dinkelbach's
# method** for maximising a ratio, and using it here is our own choice.
#
# In the example, top-k gives :math:`v = 5`. The terms are then 0 for the clickbait and 5 for each
# of the others, so we choose the lecture and the concert, and :math:`v` becomes 6.67. The next
# round chooses the same two items, so we stop.


def best_slate(odds, values, size=SLATE):
    best = slate_value(odds, values, (odds * values).topk(size).indices)
    while True:
        slate = (odds * (values - best[..., None])).topk(size).indices
        found = slate_value(odds, values, slate)
        if not (found > best).any():
            return slate
        best = torch.maximum(found, best)


print("The best 10 of 1,000:", best_slate(torch.rand(1000), torch.rand(1000), 10).tolist())

# %%
# ``best_slate`` solves even the largest problem in our table quickly. On small problems, we can
# check it and the package's optimiser by trying every slate.

# fold: Compare both optimisers with brute force on 200 random problems
odds, values = torch.rand(200, 10).double() * 4, torch.rand(200, 10).double() * 10
every = torch.tensor(list(itertools.combinations(range(10), SLATE)))
brute_force = torch.stack([slate_value(odds, values, s.expand(200, -1)) for s in every]).amax(0)
for optimizer in (best_slate, slates.exact):  # ours, and the package's
    found = slate_value(odds, values, optimizer(odds, values, SLATE))
    torch.testing.assert_close(found, brute_force)

# %%
# The target
# ----------
# We learn the item values by **temporal-difference (TD) learning**. A transition tells us the
# result of the one choice that the user made, so we move the value of that choice towards the
# **Q-learning target**
#
# .. math:: y = r + \gamma \max_{A'} Q(x', A').
#
# Here :math:`r` is the reward, :math:`\gamma` is the discount factor, :math:`x'` is the next state,
# and the maximum is over the slates :math:`A'` that we could show there. If the user left, the
# target is just :math:`r`. The difference :math:`y - q(x, i)` is the **TD error**, and we minimise
# its square. For example, with :math:`r = 4`, :math:`\gamma = 0.99` and a best next slate worth
# 100, the target is 103.
#
# The target uses the *best* next slate, regardless of which slate the logging policy actually
# showed. Q-learning is therefore **off-policy**, and can learn a good policy from the log of a
# random one.
#
# The discounted return of a session is on the order of 100, and one choice changes it by only a few
# units. If we learned each item value separately, the estimation errors would hide those
# differences. So we write each item value as a shared **baseline**, which is the value of the
# no-click outcome, plus a small **gain** for the item's topic. This parameterisation is our own
# addition. The baseline takes the last response as its input, because a watch time below 4 is the
# only visible sign that the budget is empty or nearly empty.
#
# The agent is given a ``planner``, a function that returns the best slate and its value. During
# training, the agent uses that value in its target. During **serving**, when it makes
# recommendations to users, it shows that slate.


class Agent(nn.Module):
    def __init__(self, odds_of, planner):
        super().__init__()
        self.odds_of, self.planner = odds_of, planner
        self.baseline, self.gains = nn.Linear(2, 1), nn.Parameter(torch.zeros(20))

    def no_click_value(self, state):
        return 30 * self.baseline(state["last"])[:, 0]  # scaled, to reach 100 in few updates

    @torch.no_grad()
    def plan(self, state):
        baseline = self.no_click_value(state)
        item_values = baseline[:, None] + self.gains[state["topic"]]
        return self.planner(self.odds_of(state["interest"]), baseline, item_values)

    def fit(self, log, gamma=0.99, updates=250):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.08)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, updates)
        for _ in range(updates):
            batch = rows(log, torch.randint(len(log["reward"]), (1536,)))
            target = batch["reward"] + gamma * ~batch["left"] * self.plan(batch["next"])[1]
            gain = (self.gains[batch["state"]["topic"][:, :SLATE]] * batch["click"]).sum(1)
            loss = (self.no_click_value(batch["state"]) + gain - target).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
        return self


# %%
# Here is a first planner, which applies the optimiser from the last section to the item values.


def first_planner(odds, no_click_value, item_values):
    slate = best_slate(odds, item_values)
    return slate, slate_value(odds, item_values, slate)


# %%
# We evaluate each policy on 300 new users, for one whole session each, and report the mean return.
# We compare it with a random policy, and with the **myopic** policy, which shows the items that are
# most likely to be clicked now and ignores the future.

# fold: Train one agent for each seed, and evaluate policies


def evaluate(policy, users=300):
    envs = gymnasium.make_vec(ENV, users)
    observations, _ = envs.reset(seed=100)
    returns, present = np.zeros(users), np.ones(users, bool)
    while present.any():
        observations, rewards, left, _, _ = envs.step(policy(features(observations)).numpy())
        returns, present = returns + rewards * present, present & ~left
    return returns


def train_and_evaluate(planner):
    agents = [Agent(f, planner).fit(log) for f, log in zip(choice_models, logs, strict=True)]
    return agents, [evaluate(lambda state, agent=agent: agent.plan(state)[0]) for agent in agents]


def report(name):
    print(f"{name:>14}:", *(f"{run.mean():5.0f}" for run in results[name]))


# %%
# .. predict::
#
#    ``first_planner`` never uses its argument ``no_click_value``. Will its agents do worse than the
#    random policy, about as well as the myopic policy, or much better?
#
#    .. answer::
#
#       They do about as well as the myopic policy. The next section explains why.

results = {
    "random": [evaluate(lambda state: torch.rand(state["topic"].shape).topk(SLATE).indices)],
    "myopic": [evaluate(lambda state: state["interest"].topk(SLATE).indices)],
}
first_agents, results["first planner"] = train_and_evaluate(first_planner)
for name in results:
    report(name)

myopic = results["myopic"][0].mean()
for run in results["first planner"]:
    assert results["random"][0].mean() < run.mean() < myopic + 20

# %%
# The missing outcome
# -------------------
# Nothing crashed, and the agent beats the random policy, so it would be easy to stop here. But on
# every seed it stays close to the myopic policy, which needs no learning at all. When a value-based
# agent disappoints, a useful first check is to compare the return that it predicts with the return
# that it earns.

expected = first_agents[0].plan(rows(logs[0]["state"], slice(0, 1000)))[1].mean()
earned = results["first planner"][0].mean()
print(f"The agent predicts {expected:.0f} for a new user, and earns {earned:.0f}.")
assert expected < earned / 5

# %%
# The agent predicts the reward of only a few clicks, although a session contains dozens. The
# prediction is discounted and the earned return is not, but that cannot explain the gap. A discount
# factor of 0.99 gives an **effective horizon** of :math:`1 / (1 - 0.99) = 100` environment steps,
# which is longer than most of these sessions.
#
# The cause is that ``slate_value`` sums over the items of the slate only. Their probabilities do
# not add up to 1, because the user may click nothing. Leaving out that outcome gives it a value of
# 0, as if a user who does not click had left for good.
#
# Every target therefore multiplies the value of the next state by the probability of a click, as
# well as by :math:`\gamma`. If that probability is 0.7, the horizon shrinks to
# :math:`1 / (1 - 0.99 \times 0.7)`, or about 3 environment steps. The agent believes that it must
# get a click to keep the session alive, so it behaves much like the myopic policy.
#
# The fix is to count the no-click outcome as a choice like any other. Call its value :math:`b`, the
# baseline. Since all the probabilities add up to 1, we can write
#
# .. math:: Q(x, A) = b + \frac{\sum_{i \in A} w_i \, (q_i - b)}{1 + \sum_{i \in A} w_i}.
#
# The fraction is our ``slate_value``, applied to the gains :math:`q_i - b`. With odds of 2 and 1,
# item values of 104 and 108, and :math:`b = 100`, this gives 100 + (8 + 8) / 4 = 104. The first
# planner would have said 79.


def planner(odds, no_click_value, item_values):
    gains = item_values - no_click_value[:, None]
    slate = best_slate(odds, gains)
    return slate, no_click_value + slate_value(odds, gains, slate)


agents, results["fixed planner"] = train_and_evaluate(planner)
report("fixed planner")
assert all(run.mean() > myopic + 20 for run in results["fixed planner"])

# %%
# Every seed now beats the myopic policy by a wide margin. We can keep this bug from returning with
# a test that needs no training: if every outcome is worth 100, then every slate must be worth 100.


def counts_every_outcome(planner):
    _, value = planner(torch.rand(50, 10), torch.full((50,), 100.0), torch.full((50, 10), 100.0))
    return torch.allclose(value, torch.tensor(100.0))


assert counts_every_outcome(planner)
assert not counts_every_outcome(first_planner)

# %%
# What did the agents learn? They cannot see the quality of a topic, but we can read it from the
# simulator and compare it with their gains.

# fold: Plot the learned gains against the hidden quality, and check them
# alt: Each topic's learned gain against its hidden quality. With the fixed planner the gain
#   rises with quality. With the first planner it is nearly flat.
fig, ax = plt.subplots(figsize=(6.4, 3.2))
for name, group, style in [
    ("fixed planner", agents, {"color": COLORS["blue"], "marker": "o"}),
    ("first planner", first_agents, {"color": COLORS["red"], "marker": "x"}),
]:
    gains = torch.cat([agent.gains.detach() for agent in group])
    ax.scatter(np.tile(TOPIC_QUALITY, len(group)), gains, s=18, label=name, **style)
ax.set(xlabel="the topic's hidden quality", ylabel="gain (watch time)")
ax.legend()
plt.show()

for agent, first in zip(agents, first_agents, strict=True):
    assert np.corrcoef(TOPIC_QUALITY, agent.gains.detach())[0, 1] > 0.6
    assert first.gains.std() < agent.gains.std() / 3

# %%
# Each point is one topic for one seed. With the fixed planner, the gains tend to rise with quality,
# although they may level off among the best topics. With the first planner they are almost flat.
# Nearly every click gives the same immediate reward, so the differences between topics must come
# from what happens after the click: users leave more often after some topics than after others.
#
# Beside the package and the paper
# --------------------------------
# :class:`rlfleet.SlateQ` has the same three parts, with some additions:
#
# - It collects its own transitions as it learns, and samples them from a **replay buffer**.
# - It computes targets with a **target network**, a copy of its model that changes more slowly.
# - Its discount factor is 0.999, and its target is a **λ-return**, which mixes in the rewards of
#   several environment steps. A user's departure then affects the targets of several earlier
#   choices, and not only the last one. The λ-return is our own addition, and the paper uses the
#   one-step target.
#
# The package uses the exact slate optimiser by default. It also offers ``"top_k"``, which ranks
# items by odds times *gain*. The paper's top-k ranks them by odds times the whole item value, so
# the two can choose different slates. :doc:`/reference/slateq` explains the difference with an
# example.
#
# We train the package's agent for about as many environment steps as one of our logs contains.

with rlfleet.SlateQ(ENV, workers=0, seed=0) as algo, tempfile.TemporaryDirectory() as folder:
    algo.train(max_steps=300_000)
    results["rlfleet.SlateQ"] = [np.array(algo.evaluate(episodes=300)["returns"])]
    algo.save(f"{folder}/slateq.pt")
    trained = rlfleet.load_policy(f"{folder}/slateq.pt")

report("rlfleet.SlateQ")
assert results["rlfleet.SlateQ"][0].mean() > 230

# %%
# The paper uses the same numbers of candidates, items per slate and environment steps. The returns
# in the table below come from published notes on the paper, which agree with each other. We have
# not checked them against the paper itself. **SARSA** is an alternative to Q-learning, and
# **greedy** is another slate optimiser. You will write both in the exercises.
#
# ================================================= ======
# Policy in the paper                               Return
# ================================================= ======
# random                                            159.2
# myopic, top-k                                     166.3
# SARSA, top-k serving                              168.4
# SARSA, greedy serving                             172.1
# Q-learning, exact slates in training and serving  174.6
# ================================================= ======

# fold: Plot our returns beside the paper's, and check them
paper = {"random": 159.2, "myopic": 166.3, "fixed planner": 174.6, "rlfleet.SlateQ": 174.6}

# alt: Mean return of five policies. Random, myopic and the first planner lie near the paper's
#   figures, from 159 to 175. The fixed planner and the package are well above them.
fig, ax = plt.subplots(figsize=(6.4, 3.4))
for row, runs in enumerate(results.values()):
    heights = row + 0.2 * (np.arange(len(runs)) - (len(runs) - 1) / 2)
    errors = [1.96 * run.std(ddof=1) / math.sqrt(len(run)) for run in runs]
    ours = ax.errorbar(np.mean(runs, 1), heights, xerr=errors, fmt="o", ms=4, c=COLORS["blue"])
places = [list(results).index(name) for name in paper]
theirs = ax.scatter(paper.values(), places, marker="|", s=300, color=COLORS["orange"])
ax.set_yticks(range(len(results)), results)
ax.set(xlabel="mean return (watch time per session)", ylim=(len(results) - 0.5, -0.5))
ax.legend([ours, theirs], ["ours, one dot for each seed", "the paper"], loc="upper right")
plt.show()

assert all(abs(results[name][0].mean() - paper[name]) < 8 for name in ("random", "myopic"))
assert abs(np.mean(results["first planner"]) - paper["fixed planner"]) < 12

# %%
# Each horizontal bar is a 95% confidence interval over 300 users. Our random and myopic policies
# score close to the paper's. Our fixed planner and the package do not: both improve on the myopic
# policy by far more than the paper's 5%.
#
# We do not know the reason. The paper's simulator may differ from the released one, whose rules we
# follow. We also note that our first planner scores close to the paper's Q-learning result, and
# that the SlateQ agent released with RecSim also gives the no-click outcome a value of 0. That does
# not prove that the paper's experiments did the same.
#
# One user's session
# ------------------
# Why does maximising clicks earn less watch time? We serve the same twelve users with the myopic
# policy and with the package's SlateQ, and read their hidden budgets from the simulator. The figure
# shows the user for whom the difference between the two policies is closest to the median.

# fold: Record twelve users' sessions under both policies


def session(act, seed):
    env = gymnasium.make(ENV)
    observation, _ = env.reset(seed=seed)
    steps, left = [], False
    while not left:
        slate = act(observation)
        topics = observation["candidates"]["topics"][slate].argmax(1)
        step = {"interest": observation["user"]["interests"][topics].astype(float).round(2)}
        observation, reward, left, _, _ = env.step(slate)
        step["quality"] = TOPIC_QUALITY[topics].round(1)
        step["click"] = observation["response"]["click"]
        budget = max(0, env.unwrapped.users.budget[0])
        steps.append(step | {"reward": round(reward, 2), "budget": round(budget, 1)})
    return map_leaves(lambda *column: np.array(column), *steps)


def most_clickable(observation):
    interest = observation["candidates"]["topics"] @ observation["user"]["interests"]
    return np.argsort(-interest)[:SLATE]


policies = {"myopic": most_clickable, "SlateQ": trained.act}
users = [{name: session(act, seed) for name, act in policies.items()} for seed in range(12)]
gaps = np.array([user["SlateQ"]["reward"].sum() - user["myopic"]["reward"].sum() for user in users])
users = [users[i] for i in np.argsort(abs(gaps - np.median(gaps)))]  # the most typical first
assert np.median(gaps) > 30

# %%

# fold: Plot one user's budget and watch time
# alt: One user's remaining budget and total watch time at each step. The myopic policy drains
#   the budget sooner, and SlateQ ends with the higher total.
# thumbnail
fig, (left_ax, right_ax) = plt.subplots(1, 2, figsize=(6.8, 3.2))
for name, color in [("myopic", COLORS["orange"]), ("SlateQ", COLORS["blue"])]:
    left_ax.plot([200, *users[0][name]["budget"]], color=color, label=name)
    right_ax.plot(np.cumsum([0, *users[0][name]["reward"]]), color=color)
left_ax.set(xlabel="environment step", ylabel="time budget left")
right_ax.set(xlabel="environment step", ylabel="watch time so far")
left_ax.legend()
plt.show()

sooner, later = (users[0][name]["reward"] for name in policies)
assert len(sooner) < len(later) and sooner.sum() < later.sum()

# %%
# .. interactive:: session.js
#    :data: users
#
#    Move through the session with the slider or the arrow keys. Compare the interest and the
#    quality of the items that each policy shows, then try another user.
#
# Each curve ends when the user leaves. The budget falls faster under the myopic policy, which shows
# whatever the user likes regardless of its quality, and most topics have low quality. SlateQ's
# session lasts longer, and so it collects more watch time in total. One user could be a fluke, so
# here are the averages over all twelve.

# fold: Summarise the twelve sessions
summary = {}
for name in policies:
    click, quality = (np.concatenate([u[name][key] for u in users]) for key in ("click", "quality"))
    summary[name] = np.array([click.sum(1).mean(), quality[click == 1].mean(), len(click) / 12])
    line = "{}: {:.0%} of slates clicked, mean quality {:+.1f}, {:.0f} slates per session"
    print(line.format(name, *summary[name]))

assert list(summary["myopic"] > summary["SlateQ"]) == [True, False, False]

# %%
# The myopic policy has the higher **click-through rate**, but its users watch worse items and leave
# sooner. If you compared the two policies by clicks per slate, you would choose the wrong one.
#
# Recap
# -----
# - If the user chooses at most one item and only that choice matters, the value of a slate is the
#   sum of the **item values**, each multiplied by the probability of that choice.
# - A **choice model** learns those probabilities from clicks, and Q-learning learns the item
#   values.
# - Items compete for one click, so **top-k** can miss the best slate. Dinkelbach's method finds it
#   with a few sorts.
# - The no-click outcome has a value of its own. Leaving it out shortens the horizon, and makes the
#   agent **myopic**.
# - To debug a value function, compare the return that it predicts with the return that the policy
#   earns.
#
# :doc:`/reference/slateq` shows how to train on your own recommender. The next lesson,
# :lesson:`nested_observations_on_gpu`, shows what can go wrong when nested observations move to a
# GPU.
#
# Questions
# ---------
# .. question::
#
#    The no-click outcome is worth 100. You can show one item: either A, with odds 4 and value 101,
#    or B, with odds 1 and value 110. Which is better?
#
#    .. hint:: Work with the gains, which are 1 and 10.
#
#    .. answer::
#
#       B is better. Showing A is worth 100 + 4/5 = 100.8, and showing B is worth 100 + 10/2 = 105.
#
# .. question::
#
#    On another site, users leave sooner when they merely *see* an offensive thumbnail, even if they
#    do not click it. Can SlateQ represent that?
#
#    .. answer::
#
#       No. It breaks the second assumption, because the next state now depends on an item that the
#       user did not choose.
#
# .. question::
#
#    In what kind of environment would ``first_planner`` be correct?
#
#    .. answer::
#
#       It would be correct if the session ended, with no reward, whenever the user clicked nothing.
#       The value of the no-click outcome would then really be 0.
#
# Exercises
# ---------
# .. exercise:: Compute the target from its definition
#    :difficulty: medium
#    :minutes: 15
#
#    Write ``slateq_target``, the Q-learning target for one transition, without using this page's
#    functions. Enumerate every slate of ``size`` items, compute the probability of each choice, and
#    take the best slate's value. ``odds`` and ``item_values`` are lists with one entry for each
#    candidate of the next state, and ``left`` is true if the user left.

from rlfleet.testing import exercise, expect


@exercise
def check_target(slateq_target):
    generator = torch.Generator().manual_seed(0)
    for left, no_click_value, hint in [
        (False, 0.0, "Divide each item's odds by 1 plus the sum of the slate's odds."),
        (False, 8.0, "The items' probabilities do not add up to 1. What is no click worth?"),
        (True, 8.0, "If the user has left, there is no future value to add."),
    ]:
        odds, item_values = torch.randint(1, 20, (2, 1, 5), generator=generator).float()
        best = planner(odds / 10, torch.tensor([no_click_value]), item_values)[1].item()
        given = {
            **{"reward": 4.0, "left": left, "odds": (odds[0].double() / 10).tolist()},
            **{"no_click_value": no_click_value, "item_values": item_values[0].tolist()},
            **{"size": SLATE, "gamma": 0.9},
        }
        expect(slateq_target(*given.values()), 4 + 0.9 * best * (not left), given=given, hint=hint)


# %%


def slateq_target(reward, left, odds, no_click_value, item_values, size, gamma):
    raise NotImplementedError


check_target(slateq_target)

# %%
# .. solution::
#
#    Clicking nothing is one more outcome of every slate, with odds of 1. The check computes the
#    same targets with ``planner``, which does not enumerate the slates.


def slateq_target(reward, left, odds, no_click_value, item_values, size, gamma):
    def value_of(slate):
        outcomes = [(1, no_click_value), *((odds[i], item_values[i]) for i in slate)]
        total = sum(w for w, _ in outcomes)
        return sum(w / total * value for w, value in outcomes)

    best = max(map(value_of, itertools.combinations(range(len(odds)), size)))
    return reward if left else reward + gamma * best


check_target(slateq_target)

# wrong: no click is worth nothing, or the user never leaves
check_target.assert_rejects(lambda r, left, odds, _, *rest: slateq_target(r, left, odds, 0, *rest))
check_target.assert_rejects(lambda reward, left, *rest: slateq_target(reward, False, *rest))

# %%
# .. exercise:: Fill the slate greedily
#    :difficulty: medium
#    :minutes: 15
#
#    A **greedy** optimiser fills the slate one position, or slot, at a time. For each slot, it
#    tries adding each remaining item, and keeps the one that gives the partial slate the highest
#    value. Write ``greedy(odds, values, size)`` for one user, and return a list of indices in the
#    order in which you chose them. Does it leave out the clickbait in our example? Would it always
#    find the best slate?


@exercise
def check_greedy(greedy):
    generator = torch.Generator().manual_seed(0)
    for odds, values in torch.rand(20, 2, 6, generator=generator).double() * 4:
        expect(
            greedy(odds, values, 3),
            slates.greedy(odds, values, 3),
            given={"odds": odds, "values": values, "size": 3},
            hint="Judge each item by slate_value, together with those that you have chosen.",
        )


# %%


def greedy(odds, values, size):
    raise NotImplementedError


check_greedy(greedy)

# %%
# .. solution::
#
#    It leaves out the clickbait here, because the lecture alone is worth 5 and the clickbait alone
#    is worth 4. However, it never removes an item, so it can miss the best slate. If the
#    clickbait's value is 6.5, it wins the first slot, although the best slate still leaves it out.


def greedy(odds, values, size):
    slate = []
    for _ in range(size):
        rest = [item for item in range(len(odds)) if item not in slate]
        slate.append(max(rest, key=lambda i: slate_value(odds, values, torch.tensor([*slate, i]))))
    return slate


check_greedy(greedy)
assert 0 not in greedy(torch.tensor([4.0, 1.0, 1.0]), torch.tensor([5.0, 10.0, 10.0]), 2)
tempting = torch.tensor([4.0, 1.0, 1.0]), torch.tensor([6.5, 10.0, 10.0])
assert 0 in greedy(*tempting, 2) and 0 not in best_slate(*tempting, 2)

# wrong: ranks the items by what each is worth alone
check_greedy.assert_rejects(lambda w, values, size: (w * values / (1 + w)).topk(size).indices)

# %%
# .. exercise:: Write the SARSA target
#    :difficulty: easy
#    :minutes: 10
#
#    **SARSA** is the on-policy counterpart of Q-learning. Its target uses the slate that was
#    actually shown next, instead of the best one, so it learns the values of the policy that
#    produced the log. That policy always showed the first three candidates. Write
#    ``sarsa_planner``, with the same arguments and results as ``planner``. The check trains an
#    agent with your planner, and then serves users with ``planner``.


@exercise
def check_sarsa(sarsa_planner):
    given = {
        "odds": torch.tensor([[1.0, 1, 2, 1, 1], [2, 1, 1, 1, 1]]),
        "no_click_value": torch.tensor([10.0, 5]),
        "item_values": torch.tensor([[0.0, 10, 20, 30, 40], [5, 5, 5, 9, 9]]),
    }
    slate, value = sarsa_planner(*given.values())
    expect(slate, [[0, 1, 2]] * 2, given=given, hint="The first result is each user's slate.")
    expect(value, [12, 5], given=given, hint="The second is its value. No click counts too.")
    agent = Agent(choice_models[0], sarsa_planner).fit(logs[0])
    agent.planner = planner
    score = evaluate(lambda state: agent.plan(state)[0]).mean()
    ok, hint = score > myopic + 10, "Your planner must work for any number of users."
    expect(score, "a return well over the myopic policy's", ok=ok, given="the first log", hint=hint)
    print(f"SARSA earns {score:.0f}, and the myopic policy {myopic:.0f}.")


# %%


def sarsa_planner(odds, no_click_value, item_values):
    raise NotImplementedError


check_sarsa(sarsa_planner)

# %%
# .. solution::
#
#    A low-quality topic shortens a session under any policy. Choosing the best slate under the
#    random policy's values is therefore already a large improvement. In the package, this is
#    ``target="sarsa"``.


def sarsa_planner(odds, no_click_value, item_values):
    slate = torch.arange(SLATE).expand(len(odds), -1)
    return slate, no_click_value + slate_value(odds, item_values - no_click_value[:, None], slate)


check_sarsa(sarsa_planner)

# wrong: leaves out no click, as the first planner did
check_sarsa.assert_rejects(lambda odds, base, values: sarsa_planner(odds, 0 * base, values))

# %%
# Further reading
# ---------------
# - Ie et al. (2019), `Reinforcement Learning for Slate-based Recommender Systems
#   <https://arxiv.org/abs/1905.12767>`_, introduces the decomposition and reports a live experiment
#   on YouTube.
# - `RecSim <https://github.com/google-research/recsim>`_ is the simulator whose rules we follow.
#   Its ``slate_decomp_q_agent.py`` contains the top-k, greedy and brute-force optimisers.
# - Giovanidis (2022), `SlateFree <https://arxiv.org/abs/2209.01876>`_, describes a decomposition
#   into items that needs no choice model.
