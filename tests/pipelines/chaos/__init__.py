"""Workers write numbered lines through the real Collector, while both are killed at random.

python -m tests.pipelines.chaos --lines 10000000 --kills 100
"""
