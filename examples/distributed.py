"""Exact inference and training on all the devices of one machine, or of a Slurm job.

    python examples/distributed.py OUT
    srun --nodes=2 --ntasks-per-node=4 --gpus-per-node=4 python examples/distributed.py OUT

For several processes by hand, run this once for each I from 0 to N - 1:

    python examples/distributed.py OUT --coordinator HOST:PORT --processes N --process I

OUT must be a folder that every process sees. Only process 0 writes to it.
"""

import argparse
import os
from pathlib import Path

import jax

import lmtheory as lt

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("out", type=Path)
parser.add_argument("--tasks", type=int, default=100_003)
parser.add_argument("--steps", type=int, default=200)
parser.add_argument("--coordinator")
parser.add_argument("--processes", type=int)
parser.add_argument("--process", type=int)
options = parser.parse_args()

jax.config.update("jax_enable_x64", True)
if options.coordinator:
    jax.distributed.initialize(
        options.coordinator,
        options.processes,
        options.process,
        cluster_detection_method="deactivate",
        coordinator_bind_address=options.coordinator,
    )
elif int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
    jax.distributed.initialize()  # JAX reads the rest from Slurm.


def chains(indices):
    keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(0), indices)
    logits = jax.vmap(lambda key: jax.random.normal(key, (4, 4)))(keys)
    return lt.NGramTasks(jax.nn.softmax(2 * logits))


# From here on, every process makes the same calls, and gets the same whole results.
language = lt.shard(lt.Language(lt.GeneratedTasks(chains, options.tasks)))
sample = language.sample(jax.random.key(1), 16, 256)
posterior = language.posterior(sample.tokens)

model = lt.nn.Transformer(4, 32, width=32, depth=2, heads=2, key=jax.random.key(2))
checkpoint = options.out / "checkpoint.safetensors"
run = lt.nn.train(
    model, language, steps=options.steps, key=jax.random.key(3), checkpoint=checkpoint
)
lt.save(run.model, options.out / "model.safetensors")

if jax.process_index() == 0:
    found = int((posterior.dominant == sample.tasks).sum())
    print(f"{language.num_tasks:,} tasks on {jax.device_count()} devices")
    print(f"{found} of 16 tasks identified; mean log evidence {posterior.log_evidence.mean():.9f}")
    print(f"KL to Bayes after {options.steps} steps: {run.history['kl'][-1]:.3f}")
