"""`upkeep`: reports skewed workloads and unmutated pods, sets deletion costs, and moves pods to rebalance workloads."""
