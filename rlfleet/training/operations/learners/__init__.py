"""Several learners, as data parallelism on ``torch.distributed``.

Each learner is a whole algorithm with its own share of the workers. All run the same iteration on
different data, and average their gradients inside each update. Between iterations only rank 0 is
active: it runs the loop and the callbacks, and then brings the others up to date.

- ``averaging.py``: what the learners pool during an iteration.
- ``replicas.py``: how rank 0 commands the others, and keeps their state equal to its own.
- ``launching.py``: starting and stopping their processes, locally or under torchrun.
- ``collectives.py``: the communication underneath.
"""
