"""The paper's ablation study: one training run for each strategy and seed, scored identically and compared."""
