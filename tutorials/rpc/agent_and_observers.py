r"""
An agent and its observers
==========================

How can one process call a method on an object that lives in another process? This lesson introduces
PyTorch's remote procedure calls, and uses them to train one agent on episodes that several other
processes collect.

.. objectives::

   - Call functions and methods in another process, using RPC, futures and remote references.
   - Split REINFORCE into one process that learns and several that step environments.
   - Debug a distributed program by running the same code in a single process.
   - Recognise a discount factor that is too small, and episodes that are cut short by accident.

.. prerequisites::

   You should know how to train a small network in PyTorch. We summarise REINFORCE here, and
   :lesson:`policy_gradients` derives it. The task is CartPole, from :lesson:`five_minutes`: push a
   cart left or right to keep a pole upright. Each environment step earns a reward of 1, and an
   episode ends when the pole falls, the cart leaves the track, or 500 steps have passed.

.. diagram:: Three processes. Only the agent has a policy, and only the observers have environments.
   :alt: Two observers each send observations to one agent, which answers with actions.

   *Agent: chooses actions, learns
   Observer 1: steps CartPole | Observer 2: steps CartPole

   Observer 1 -> Agent: observation
   Agent --> Observer 1: action
   Observer 2 -> Agent: observation
   Agent --> Observer 2: action

The words *agent* and *observer* come from PyTorch's own RPC tutorial, so we use them in this part
of the course. Elsewhere, the agent is called the *learner* and an observer is called a *worker*.

.. note::

   Torch 2.16 deprecates ``torch.distributed.rpc``, and a later version will remove it. These
   lessons run on versions 2.11 to 2.16, so install ``torch<2.17`` for them. The concepts are still
   worth learning, because the libraries that replace RPC also have remote objects and futures.
   :lesson:`after_rpc` ports this program to two of them, Monarch and Ray.
"""

# %%
# Remote procedure calls
# ----------------------
# Two processes do not share their Python objects, so they must cooperate by sending messages. A
# **remote procedure call (RPC)** makes an exchange of messages look like a function call. The
# caller sends the name of a function and its arguments, another process runs the function, and the
# result is sent back.
#
# The processes that can call each other form a group. The number of processes is the **world
# size**, and each process has a name and a **rank**, which is its index, counted from 0. A process
# joins the group with ``rpc.init_rpc``, and from then on it answers calls in background threads. It
# leaves with ``rpc.shutdown``, which waits until every process in the group has called it.

# fold: Imports
import functools
import math
import os

import gymnasium as gym
import matplotlib.pyplot as plt
import numpy as np
import torch
from torch import nn

import rlfleet

rlfleet.plots.use_style()
torch.set_num_threads(1)

# %%
# The next cell checks that your build of torch includes RPC. The Windows build does not, so on
# Windows use WSL, or open this page in Colab. The rlfleet package does not need RPC, because
# :class:`rlfleet.IMPALA` uses ordinary processes unless you ask for ``backend="rpc"``.

# fold: Import RPC
from rlfleet.workers.torch_rpc import require_rpc

require_rpc()  # raises an error that says what to install if RPC is missing

from torch.distributed import rpc

# %%
# There are three ways to make a call:
#
# - ``rpc.rpc_sync`` waits for the function to finish, and returns its result.
# - ``rpc.rpc_async`` returns immediately with a **future**, which is a placeholder for a result
#   that has not arrived yet. The future's ``wait()`` method blocks until the result is there.
# - ``rpc.remote`` leaves the result in the other process, and returns a **remote reference (RRef)**
#   to it. The process that holds the object is called its **owner**.
#
# The function below tries all three. :func:`rlfleet.launch` is only there to start the processes:
# it calls ``tour(rank, world_size)`` in each one, and returns their results in order of rank.


def tour(rank, world_size):
    rpc.init_rpc(["here", "there"][rank], rank=rank, world_size=world_size)
    seen = {}
    if rank == 0:
        # Call a function there, and wait for its result.
        seen["process id"] = rpc.rpc_sync("there", os.getpid)

        # Start a call, and get a future at once. Wait only when the result is needed.
        future = rpc.rpc_async("there", torch.add, args=(torch.ones(2), 1))
        seen["sum"] = future.wait().tolist()

        # Make an object there, and keep only a reference to it.
        notes = rpc.remote("there", list)
        notes.rpc_sync().append("first")
        notes.rpc_async().append("second").wait()
        notes.to_here().append("lost")  # to_here fetches a copy, so this changes nothing there
        seen["notes"] = notes.to_here()
    rpc.shutdown()  # rank 1 comes straight here, and answers calls while it waits
    return os.getpid(), seen


(here, seen), (there, _) = rlfleet.launch(tour, world_size=2)
print(f"rank 0 was process {here}, and saw", seen, sep="\n")

# %%

# fold: Check the results
assert seen == {"process id": there, "sum": [2, 2], "notes": ["first", "second"]}
assert here != there

# %%
# The two process ids in the output differ, so ``os.getpid`` really ran in the other process. Now
# look at the list. ``notes.rpc_sync()`` and ``notes.rpc_async()`` return **proxies**: when you call
# a method on a proxy, the owner runs that method on the real object. That is how ``"first"`` and
# ``"second"`` reached the list. In contrast, ``to_here()`` fetches a copy, so ``"lost"`` was
# appended only to the copy.
#
# Arguments and results are **serialised** (converted to bytes) with ``pickle``, so the receiver
# always gets a copy. A function or a class is sent by name, so both processes must have its code.
# An RRef can itself be an argument, which is how we will tell each observer where the agent is.
#
# The observer
# ------------
# An observer owns an environment but has no policy, so it asks the agent for every action. Along
# with the observation it sends ``draw``, a uniform random number between 0 and 1 that the agent
# uses to sample the action. For example, if the policy pushes right with probability 0.7, then any
# draw below 0.7 means "right".
#
# Sending the draw is our own addition to PyTorch's tutorial. If the agent generated the random
# numbers, then the number that each observer received would depend on whose call arrived first.
# With one generator in each observer, a run is exactly reproducible.


class Observer:
    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.env = gym.make("CartPole-v1")
        self.env.reset(seed=int(self.random.integers(2**31)))

    def play(self, agent, limit=math.inf):
        """Play one episode. ``agent`` is an RRef."""
        episode = {"observations": [], "actions": [], "rewards": []}
        observation, _ = self.env.reset()
        terminated = truncated = False
        while not (terminated or truncated) and len(episode["rewards"]) < limit:
            observation = observation.tolist()
            action = agent.rpc_sync().act(observation, self.random.random())
            episode["observations"].append(observation)
            episode["actions"].append(action)
            observation, reward, terminated, truncated, _ = self.env.step(action)
            episode["rewards"].append(reward)
        return episode | {"terminated": terminated}

    def collect(self, agent, quota):
        """Play whole episodes until they contain at least ``quota`` steps."""
        episodes = []
        while count_steps(episodes) < quota:
            episodes.append(self.play(agent))
        return episodes


def count_steps(episodes):
    return sum(len(episode["rewards"]) for episode in episodes)


# %%
# The agent
# ---------
# The agent learns with **REINFORCE**, which makes an action more probable if the rewards that
# followed it were higher than usual. Those rewards are summarised by the **discounted return**:
#
# .. math::
#
#    G_t = r_t + \gamma r_{t+1} + \gamma^2 r_{t+2} + \dots = r_t + \gamma G_{t+1}
#
# Here :math:`r_t` is the reward at environment step :math:`t`, and the **discount factor**
# :math:`\gamma`, between 0 and 1, makes later rewards count for less. The second form lets us
# compute all the returns in one backward sweep. For example, if the pole falls after three steps
# and :math:`\gamma = 0.5`, then :math:`G_2 = 1`, :math:`G_1 = 1 + 0.5 \times 1 = 1.5` and
# :math:`G_0 = 1 + 0.5 \times 1.5 = 1.75`.
#
# The sweep needs a starting value, which is the return after the last step. If the pole fell or the
# cart left the track, the episode **terminated**, and that return is 0. If the episode reached the
# time limit, it was **truncated**, and the pole could have stayed up for longer. In that case we
# assume a reward of 1 at every later step, which gives a discounted return of :math:`1 / (1 -
# \gamma)`. This estimate is our own shortcut, and it suits only CartPole. Actor-critic methods
# instead use a value function, a network that learns to predict the return from an observation.


def discounted_returns(episode, gamma):
    following = 0.0 if episode["terminated"] else 1 / (1 - gamma)
    returns = []
    for reward in reversed(episode["rewards"]):
        following = reward + gamma * following
        returns.append(following)
    return returns[::-1]


# %%
# The **policy** :math:`\pi(a \mid x)` is the probability of choosing action :math:`a` after
# observation :math:`x`. Each update takes one gradient step on this loss:
#
# .. math::
#
#    L = -\frac{1}{N} \sum_t \frac{G_t - \bar G}{\sigma} \log \pi(a_t \mid x_t)
#
# The sum runs over the :math:`N` environment steps in the batch, :math:`\bar G` is the mean of
# their returns, and :math:`\sigma` is the standard deviation. The fraction is a normalised estimate
# of the **advantage**, which says how much better than usual the action turned out.
#
# The network has one output, a logit, whose sigmoid is the probability of pushing right. Every
# environment step will cost a remote call, so we make two choices that help the agent to learn from
# few steps. We divide each component of the observation by its typical size, because otherwise the
# network would hardly respond to the angle, which is small. We also give Adam a high learning rate
# and little momentum (the first of its ``betas`` is 0.5 instead of the default 0.9).

TYPICAL = torch.tensor([2.0, 0.5, 0.1, 0.25])  # position, velocity, angle, angular velocity


class Agent:
    def __init__(self, seed, gamma=0.98):
        torch.manual_seed(seed)
        self.network = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 1))
        self.optimizer = torch.optim.Adam(self.network.parameters(), lr=0.05, betas=(0.5, 0.999))
        self.gamma = gamma

    def logits(self, observations):
        """The log-odds of pushing right."""
        return self.network(torch.tensor(observations) / TYPICAL).squeeze(-1)

    @torch.no_grad()
    def act(self, observation, draw):
        return int(draw < self.logits(observation).sigmoid().item())

    def returns(self, episodes):
        return torch.tensor([g for e in episodes for g in discounted_returns(e, self.gamma)])

    def learn(self, episodes):
        logits = self.logits([s for e in episodes for s in e["observations"]])
        actions = torch.tensor([float(a) for e in episodes for a in e["actions"]])
        log_probs = torch.distributions.Bernoulli(logits=logits).log_prob(actions)
        returns = self.returns(episodes)
        advantages = (returns - returns.mean()) / (returns.std() + 1e-3)
        self.optimizer.zero_grad()
        (-advantages * log_probs).mean().backward()
        self.optimizer.step()


# %%
# Calls from different observers run ``act`` in different threads of the agent's process, possibly
# at the same time. It needs no lock, because it only reads the parameters, and we will call
# ``learn`` only while no observer is playing.
#
# Sharing out the work
# --------------------
# Each update has a budget of ``TOTAL_STEPS`` environment steps, which we divide among the
# observers. We call each observer's part its **quota**. One rank is the agent, so a world size of 3
# gives two observers, each with a quota of 250 steps.
#
# Why not give every observer 250 steps, however many observers there are? The batch size would then
# grow with the number of observers, so moving to a larger machine would silently change a
# hyperparameter.
#
# A quota is only a minimum. An observer always finishes its current episode, so a batch is usually
# larger than the budget. Once episodes are longer than the quota, every observer contributes one
# whole episode, so the batch size does then depend on the number of observers.

TOTAL_STEPS = 500
GOAL = 475  # the mean score of the last 10 episodes; a score is the plain sum of the rewards


def train(agent, observers, world_size, max_steps):
    """``agent`` and ``observers`` are RRefs. Returns (steps, mean score) for each batch."""
    quota = TOTAL_STEPS // (world_size - 1)
    steps, scores, curve = 0, [], []
    while steps < max_steps:
        # Start every observer before waiting for any, or they would take turns.
        futures = [observer.rpc_async().collect(agent, quota) for observer in observers]
        episodes = [episode for future in futures for episode in future.wait()]

        steps += count_steps(episodes)
        scores += [sum(episode["rewards"]) for episode in episodes]
        curve.append((steps, float(np.mean(scores[-10:]))))
        if len(scores) >= 10 and curve[-1][1] >= GOAL:
            break
        agent.local_value().learn(episodes)  # the owner of an RRef can reach the object itself
    return curve


# %%
# This is **synchronous** training: all the observers collect, then the agent updates, and then they
# collect again. The next function, ``run``, is what each process executes. Rank 0 creates the
# agent, wraps it in an RRef, and creates an observer on every other rank. The other ranks simply
# join the group and answer calls until rank 0 has finished.
#
# We set one option, the transport, which is the mechanism that carries the messages. Between
# processes on the same machine, RPC prefers to communicate through shared memory, which it checks
# continuously for new messages (busy polling), so even an idle process occupies a core. When there
# are more processes than cores, plain sockets (the ``"uv"`` transport) are much cheaper. The
# underscore in ``_transports`` means that torch may change this option.


def run(rank, world_size, seed=0):
    name = "agent" if rank == 0 else f"observer{rank}"
    options = rpc.TensorPipeRpcBackendOptions(_transports=["uv"])
    rpc.init_rpc(name, rank=rank, world_size=world_size, rpc_backend_options=options)
    curve = None
    if rank == 0:
        agent = rpc.RRef(Agent(seed))
        observers = [
            rpc.remote(f"observer{r}", Observer, args=([seed, r],)) for r in range(1, world_size)
        ]
        curve = train(agent, observers, world_size, max_steps=100_000)
    rpc.shutdown()
    return curve


# %%
# We now train in three processes. An episode's **score** is the undiscounted sum of its rewards,
# and the goal is a mean score of 475 over the last ten episodes. The limit ``max_steps`` is only
# there to stop a run that has gone wrong.

curve = rlfleet.launch(run, world_size=3)[0]
steps, score = curve[-1]
print(f"{score:.0f} over the last 10 episodes, after {steps:,} steps and {len(curve) - 1} updates")
assert score >= GOAL

# %%

# fold: Plot the learning curve
# alt: The mean score of the last ten episodes against environment steps. It starts low, and rises
#   to the dashed line of the goal.
# thumbnail
fig, ax = plt.subplots()
ax.plot(*zip(*curve, strict=True), marker="o")
ax.axhline(GOAL, color="grey", linestyle="--", label="goal")
ax.set(xlabel="environment steps", ylabel="mean score, last 10 episodes", ylim=(0, 520))
ax.legend(loc="lower right")
plt.show()

assert curve[-1][0] - curve[-2][0] > curve[0][0]  # the last round took more steps than the first

# %%
# Each dot is one batch. Notice that the dots are further apart at the end than at the start. As the
# agent improves, its episodes become longer than the quota, and the observers still finish them, so
# the batches grow.
#
# This run needed far fewer environment steps than IMPALA did in :lesson:`five_minutes`. That is not
# a fair comparison, because our agent has input scaling, a learning rate and an estimate of the
# return after truncation that were chosen by hand for CartPole.
#
# The same code in one process
# ----------------------------
# A distributed program is slow to start and awkward to debug, so it is worth being able to run the
# same code in one process. You then get a single traceback, and you can set a breakpoint anywhere.
# Our code uses only three methods of an RRef (``local_value``, ``rpc_sync`` and ``rpc_async``), and
# a small class can imitate them with ordinary calls. Its ``rpc_async`` returns the stand-in itself,
# so a call such as ``collect`` goes to ``__getattr__``, which runs the real method immediately and
# puts the result in a completed future.


class Local:
    """Stands in for an RRef, with no second process."""

    def __init__(self, value):
        self.value = value

    def local_value(self):
        return self.value

    def rpc_sync(self):
        return self.value

    def rpc_async(self):
        return self

    def __getattr__(self, method):
        def call(*args):
            future = torch.futures.Future()
            future.set_result(getattr(self.value, method)(*args))
            return future

        return call


# %%
# We pass these stand-ins to the same ``train`` function, and compare the result with the
# distributed run.


def train_locally(seed, gamma=0.98, observer=Observer, world_size=3, max_steps=100_000):
    observers = [Local(observer([seed, r])) for r in range(1, world_size)]
    return train(Local(Agent(seed, gamma)), observers, world_size, max_steps)


assert train_locally(seed=0) == curve

# %%
# The two learning curves are equal at every point. RPC changed where the code runs, but not what it
# computes. We can therefore study the next two bugs in one process, which is much faster.
#
# Failure: a discount of 0.1
# --------------------------
# It is easy to write ``gamma=0.1`` when you are thinking of "a ten per cent discount". No error is
# raised. Results vary a great deal between seeds, so we will compare seven seeds for each value,
# with the same small number of environment steps.
#
# .. predict::
#
#    Every reward in CartPole is 1, so a longer episode is better under any positive discount
#    factor. Will the agent still learn with :math:`\gamma = 0.1`?
#
#    .. answer::
#
#       In most runs it learns very little. Almost every step gets the same return, about 1.11, so
#       the returns say almost nothing about which actions were good.

SEEDS = range(7)
short_run = functools.partial(train_locally, max_steps=8_000)
healthy = [short_run(seed) for seed in SEEDS]
myopic = [short_run(seed, gamma=0.1) for seed in SEEDS]

# %%


# fold: Plot the learning curves, and compare their final scores
def compare(groups):
    fig, ax = plt.subplots()
    for colour, (label, curves) in enumerate(groups.items()):
        for points in curves:
            (line,) = ax.plot(*zip(*points, strict=True), color=f"C{colour}", alpha=0.7)
        line.set_label(label)
        print(f"{label:16} final scores:", sorted(round(points[-1][1]) for points in curves))
    ax.axhline(GOAL, color="grey", linestyle="--")
    ax.set(xlabel="environment steps", ylabel="mean score, last 10 episodes", ylim=(0, 520))
    fig.legend(loc="outside upper center", ncols=2)
    plt.show()


def median_score(curves):
    return np.median([points[-1][1] for points in curves])


# alt: Seven learning curves for each discount. With 0.98 most climb towards the goal. With 0.1 most
#   stay near the bottom.
compare({"discount 0.98": healthy, "discount 0.1": myopic})
assert median_score(healthy) > GOAL / 2 > 2 * median_score(myopic)

# %%
# Each line is one seed. Most of the runs with a discount factor of 0.1 stay near the bottom. A run
# may still improve for a while, which is why a single seed proves little. To find the cause, we
# look at the signal that the agent learns from: the returns in one 50-step episode that ends in a
# fall.

fall = {"rewards": [1.0] * 50, "terminated": True}

# %%

# fold: Plot the return at each step of this episode
# alt: Discounted return at each step of a 50-step episode, relative to its first step. With a
#   discount of 0.98 it slopes down all the way. With 0.1 it is flat until the last two steps.
fig, ax = plt.subplots()
for gamma in [0.98, 0.1]:
    returns = np.array(discounted_returns(fall, gamma))
    ax.plot(range(-50, 0), returns / returns[0], marker=".", label=f"discount {gamma}")
ax.set(xlabel="environment steps, relative to the fall", ylabel="return / the first step's return")
ax.legend()
plt.show()

# %%
# With 0.98 the return decreases steadily as the fall approaches, but with 0.1 it is flat until the
# last two steps. The **effective horizon** of a discount factor, the number of steps that it looks
# ahead, is about :math:`1 / (1 - \gamma)`. That is 50 steps for 0.98 and only 1.1 steps for 0.1.
# The bad push that causes a fall comes many steps before the fall itself, so with 0.1 it gets the
# same return as a good push. Only the last actions are penalised, and by then no action could have
# saved the pole. This is a failure of **credit assignment**.
#
# The fix is to choose a discount factor whose horizon covers the delay between a mistake and its
# consequence. Our test requires that the return is noticeably lower ten steps before the fall than
# at the start of the episode. We also check that the test fails for the bad value.


def sees_a_fall_coming(gamma, steps_ahead=10):
    returns = discounted_returns(fall, gamma)
    return returns[-steps_ahead] < 0.9 * returns[0]


assert sees_a_fall_coming(Agent(seed=0).gamma)
assert not sees_a_fall_coming(0.1)

# %%
# Failure: episodes cut at the quota
# ----------------------------------
# Our observers exceed their quotas, which makes the batch size irregular. It is tempting to stop an
# episode as soon as its length reaches the quota. A loop written as ``for step in range(quota)``
# has this effect if it starts with a reset, even if nobody intended it. We train three seeds with
# two observers that cut their episodes in this way.


class CuttingObserver(Observer):
    def collect(self, agent, quota):
        episodes = []
        while count_steps(episodes) < quota:
            episodes.append(self.play(agent, limit=quota))
        return episodes


cut = [short_run(seed, observer=CuttingObserver) for seed in SEEDS[:3]]

# %%

# fold: Plot both sets of runs, and check the ceiling
# alt: Learning curves with whole and with cut episodes. Both climb at first, but no cut one
#   gets past a score of 250.
compare({"whole episodes": healthy[:3], "cut episodes": cut})

ceiling = TOTAL_STEPS // 2  # the quota of each of two observers
best = max(score for points in cut for _, score in points)
assert 0.8 * ceiling < best <= ceiling < GOAL

# %%
# The runs with cut episodes do learn, but none scores more than 250, which is exactly the quota.
# When a curve levels off at a round number, look for a limit in your own code. This bug is
# especially confusing because it depends on the number of processes. A single observer has a quota
# of 500, which equals CartPole's own time limit and so hides the bug, while ten observers could
# never score more than 50.
#
# The fix is our original ``collect``, in which the quota decides whether to start another episode
# but never ends one. We can test this without any training. We give the observer a hand-written
# policy that is known to balance the pole, and a very small quota.


class Expert:
    def act(self, observation, draw):
        position, velocity, angle, angular_velocity = observation
        return int(0.1 * position + 0.3 * velocity + 5 * angle + angular_velocity > 0)


def can_reach_the_goal(observer):
    episodes = observer(seed=0).collect(Local(Expert()), quota=50)
    return sum(episodes[0]["rewards"]) >= GOAL


assert can_reach_the_goal(Observer)
assert not can_reach_the_goal(CuttingObserver)

# %%
# Returns must stay inside their episode
# --------------------------------------
# Our observers return each episode separately, which avoids a third bug. If the agent computed
# returns over one long list of rewards, the step at which the pole fell would be followed by
# rewards from the next episode, or from another observer. A fall would then have a large return, so
# the agent could not tell that anything went wrong. The package does store episodes end to end, but
# its function :func:`rlfleet.gae` uses flags that mark where each one stops.

# fold: Check that joining episodes hides the falls, and that our returns equal the package's
agent = Agent(seed=0)
episodes = [e for r in (1, 2) for e in Observer([0, r]).collect(Local(agent), quota=50)]
rewards = [reward for episode in episodes for reward in episode["rewards"]]
ends = np.cumsum([len(episode["rewards"]) for episode in episodes]) - 1

separate = agent.returns(episodes)
joined = torch.tensor(discounted_returns({"rewards": rewards, "terminated": True}, agent.gamma))
assert (separate[ends] == 1).all()
assert (joined[ends[:-1]] > 5).all()

# With values of zero and lam=1, generalised advantage estimation gives plain discounted returns.
column = torch.tensor(rewards).unsqueeze(1)  # [steps, 1]
zeros, never = torch.zeros_like(column), torch.zeros_like(column, dtype=torch.bool)
terminated = never.clone()
terminated[ends] = True
targets, _ = rlfleet.gae(column, zeros, zeros, terminated, never, gamma=agent.gamma, lam=1.0)
torch.testing.assert_close(targets[:, 0], separate)

# %%
# In several terminals
# --------------------
# The program does not depend on ``launch``, and you can start the processes by hand. Copy the two
# cells of imports, and the cells from ``Observer`` to ``run``, into a file named ``cartpole.py``.
# End the file with this line:
#
# .. code-block:: python
#
#    print(run(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])))
#
# Then open three terminals, and run the following commands in each, with ``RANK`` set to 0, 1 and
# 2. The processes find each other by connecting to the address of rank 0, a procedure called
# **rendezvous**. They must all start within a minute.
#
# .. code-block:: console
#
#    $ export MASTER_ADDR=127.0.0.1 MASTER_PORT=29500 WORLD_SIZE=3
#    $ export TP_SOCKET_IFNAME=lo GLOO_SOCKET_IFNAME=lo   # lo0 on macOS
#    $ RANK=0 OMP_NUM_THREADS=1 python cartpole.py
#
# Rank 0 prints the learning curve. ``init_rpc`` may print a harmless warning about
# ``ProcessGroupGloo``.
#
# .. warning::
#
#    RPC has no authentication, so anyone who can connect to a process can run code in it. The two
#    ``IFNAME`` variables select the loopback network interface, which keeps RPC traffic on this
#    machine, but rank 0 still opens ``MASTER_PORT`` on every network interface. Run these commands
#    only on a network that you trust. ``launch`` does not open such a port.
#
# :lesson:`many_machines` shows how to train across several computers.
#
# Recap
# -----
# - A **remote procedure call** runs a function in another process, on copies of its arguments.
# - A **future** lets you start several calls before you wait for any of them. An **RRef** lets you
#   call methods on an object that stays with its owner.
# - Divide a fixed budget of steps among the observers, so that adding processes does not multiply
#   the budget. Do not let the quota end an episode, even though finishing the episodes makes a
#   batch larger than the budget.
# - The **effective horizon**, :math:`1 / (1 - \gamma)`, must cover the delay between an action and
#   its consequences, and a return must not cross an episode boundary.
# - If the same code also runs in one process, you can debug it there.
#
# Questions
# ---------
# .. question::
#
#    Four observers each need one second to collect their quota. How long does a batch take if
#    ``train`` calls ``observer.rpc_sync().collect(...)`` on each observer in a loop?
#
#    .. answer::
#
#       It takes four seconds, because each call finishes before the next one starts. With
#       ``rpc_async``, it takes about one second, provided that there are enough cores and the agent
#       can answer all four observers quickly enough.
#
# .. question::
#
#    An observer calls ``agent.to_here()`` once, when it is created, and then chooses its actions
#    with the result. The program runs much faster, but the score never improves. Why?
#
#    .. answer::
#
#       ``to_here`` returns a copy. The agent updates its own parameters, while the observer keeps
#       acting with the initial ones. The observer would have to fetch a new copy after each update.
#
# Exercises
# ---------
# .. exercise:: Evaluate on several observers at once
#    :difficulty: medium
#    :minutes: 15
#
#    Write ``evaluate(agent, observers, episodes)``. It makes the observers ``play`` exactly
#    ``episodes`` episodes in total, and returns the list of scores. ``agent`` and the items of
#    ``observers`` are RRefs. The observers must play at the same time. Each has only one
#    environment, so call ``wait()`` on its current episode before you ask it for another.

from types import SimpleNamespace

from rlfleet.testing import exercise, expect


@exercise
def check_evaluate(evaluate):
    class Watched(Local):
        def rpc_sync(self):
            return self

        def rpc_async(self):
            return SimpleNamespace(play=self.start)

        def play(self, agent):
            return self.start(agent).wait()

        def start(self, agent):
            hint = "RPC would run both calls at once, on one environment. Wait for the first."
            expect(
                1 + (self in busy), 1, given=f"{given}: unfinished calls to one observer", hint=hint
            )
            busy.add(self)
            at_once.append(len(busy))
            played.append(episode := self.value.play(agent))
            return SimpleNamespace(wait=lambda: busy.discard(self) or episode)

    for count, episodes in (3, 7), (2, 4), (3, 2):
        busy, at_once, played, given = set(), [], [], f"{count} observers, {episodes} episodes"
        observers = [Watched(Observer(seed)) for seed in range(count)]
        scores = evaluate(Local(Agent(seed=0)), observers, episodes)
        hint = "When the episodes do not divide evenly, the last round needs fewer observers."
        expect(len(played), episodes, given=f"{given}: episodes played", hint=hint)
        hint = "A score is the plain sum of an episode's rewards."
        expect(sorted(scores), sorted(sum(e["rewards"]) for e in played), given=given, hint=hint)
        hint = (
            "The observers are taking turns. Start them all with rpc_async before you wait for any."
        )
        expect(max(at_once), min(count, episodes), given=f"{given}: playing at once", hint=hint)


# %%


def evaluate(agent, observers, episodes):
    raise NotImplementedError


check_evaluate(evaluate)

# %%
# .. solution::
#
#    We play in rounds. Each round starts one episode on every observer that is needed, and then
#    waits for all of them.


def evaluate(agent, observers, episodes):
    scores = []
    while len(scores) < episodes:
        needed = observers[: episodes - len(scores)]
        futures = [observer.rpc_async().play(agent) for observer in needed]
        scores += [sum(future.wait()["rewards"]) for future in futures]
    return scores


check_evaluate(evaluate)

# wrong: one call at a time, or all of them at once


def in_turns(agent, observers, episodes):
    players = (observers * episodes)[:episodes]
    return [sum(observer.rpc_sync().play(agent)["rewards"]) for observer in players]


def all_at_once(agent, observers, episodes):
    futures = [observer.rpc_async().play(agent) for observer in (observers * episodes)[:episodes]]
    return [sum(future.wait()["rewards"]) for future in futures]


check_evaluate.assert_rejects(in_turns)
check_evaluate.assert_rejects(all_at_once)

# %%
# .. exercise:: Pause an episode instead of cutting it
#    :difficulty: medium
#    :minutes: 10
#
#    Write a ``PausingObserver`` whose ``collect`` takes exactly ``quota`` environment steps, and
#    continues the same episode on the next call. It should return only the scores of the episodes
#    that ended during the call.


@exercise
def check_pausing(observer_class):
    observer = observer_class(seed=0)
    expect(
        [observer.collect(Local(Expert()), quota=150) for _ in range(7)],
        [[], [], [], [500], [], [], [500]],
        given="seven calls with a quota of 150, and an agent whose episodes last 500 steps",
        hint="Both the observation and the score so far must be kept from one call to the next.",
    )
    pushes_right = Local(SimpleNamespace(act=lambda observation, draw: 1))
    scores = observer_class(seed=0).collect(pushes_right, quota=100)
    given = "100 steps with an agent that drops the pole after about 10"
    hint = "An episode ends when it is terminated, as well as when it is truncated."
    ok = len(scores) >= 8 and 85 <= sum(scores) <= 100
    expect(scores, "about ten scores of about 10", ok=ok, given=given, hint=hint)


# %%


class PausingObserver(Observer):
    def collect(self, agent, quota):
        raise NotImplementedError


check_pausing(PausingObserver)

# %%
# .. solution::
#
#    The current observation and the running score become attributes, so that they last from one
#    call to the next. The workers in later lessons collect in this way, and the fixed number of
#    steps that they send is called a :term:`fragment`. Most fragments end in the middle of an
#    episode, so the learner needs a value function to estimate the rest of the return.


class PausingObserver(Observer):
    def __init__(self, seed):
        super().__init__(seed)
        self.observation, self.score = self.env.reset()[0], 0

    def collect(self, agent, quota):
        scores = []
        for _ in range(quota):
            action = agent.rpc_sync().act(self.observation.tolist(), self.random.random())
            self.observation, reward, terminated, truncated, _ = self.env.step(action)
            self.score += reward
            if terminated or truncated:
                scores.append(self.score)
                self.observation, self.score = self.env.reset()[0], 0
        return scores


check_pausing(PausingObserver)

# wrong: keeps the observation, and forgets the score


class Forgetful(PausingObserver):
    def collect(self, agent, quota):
        self.score = 0
        return super().collect(agent, quota)


check_pausing.assert_rejects(Forgetful)


class IgnoresTermination(PausingObserver):
    def __init__(self, seed):
        super().__init__(seed)
        step = self.env.step
        self.env.step = lambda action: (*(result := step(action))[:2], False, *result[3:])
        self.env.unwrapped.steps_beyond_terminated = 1  # silences Gymnasium's warning


check_pausing.assert_rejects(IgnoresTermination)

# %%
# Further reading
# ---------------
# - The next lesson, :lesson:`batched_inference`, measures what all these calls cost, and removes
#   most of them.
# - `Getting started with distributed RPC
#   <https://docs.pytorch.org/tutorials/intermediate/rpc_tutorial.html>`_ is the PyTorch tutorial
#   that introduced the agent and its observers.
# - The `RPC reference <https://docs.pytorch.org/docs/stable/rpc.html>`_ describes timeouts, options
#   and the lifetime of an RRef.
# - `Intro to policy optimization
#   <https://spinningup.openai.com/en/latest/spinningup/rl_intro3.html>`_, in Spinning Up, derives
#   the loss that we used.
