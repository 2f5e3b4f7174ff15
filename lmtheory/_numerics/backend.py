"""What the device is good at."""

import jax


def runs_in_turn() -> bool:
    """Whether loops and branches are cheap, as on a CPU.

    On an accelerator each step of a loop costs microseconds and a branch waits for the host, while
    arithmetic is nearly free. Solvers then take the forms that have neither.
    """
    return jax.default_backend() == "cpu"
