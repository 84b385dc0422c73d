"""Linear attention and state spaces: the gated delta rule, KDA and Mamba-2, which are one recurrence."""
