"""Measures the engine on this machine: the kernels' speed, and what each drafter adds."""
