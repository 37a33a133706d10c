"""What every algorithm shares.

The *core* is what an iteration needs: ``core.py``, and the sampler, learner, metrics and settings
beside it. ``operations/`` has what a long run needs, and the core does not know about it.
``algorithm.py`` joins the two.
"""
