"""`train-head`: the engine writes samples, and torch distils a multi-token-prediction head from them."""
