"""What a long run needs around its iterations. Start with ``run.py``."""
