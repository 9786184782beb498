"""Times untaught beside its peers, and prints the tables of docs/speed.md.

    python benchmarks/speed                     # every case; about two hours on two cores
    python benchmarks/speed losses loader       # some of them

Contenders take turns, each in a new process. A peer that is not installed is left out.
"""

import argparse
import os
import tempfile
from importlib import import_module
from pathlib import Path

CASES = ("throughput", "methods", "race", "budget", "recipes", "loader", "losses", "commands", "gpu")

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
parser.add_argument("--small", default="data/cifar10", help="32 px images, in train/ and test/ with class folders")
parser.add_argument("--sets", default="data", help="holds cifar10, eurosat and histology")
parser.add_argument("--large", default="data/imagenet-sample", help="photographs")
parser.add_argument("--rounds", type=int, default=3)
parser.add_argument("--only", nargs="+", default=[""], metavar="TEXT", help="the rows whose names hold one of these")
parser.add_argument("--brief", action="store_true", help="no Python calls, and in `throughput` no peers")
parser.add_argument("--every-size", action="store_true", help="in `methods`, 224 px for all and not for ten")
options = parser.parse_args()
if unknown := set(options.cases) - set(CASES):
    parser.error(f"there is no case {', '.join(unknown)}")
with tempfile.TemporaryDirectory(prefix="untaught-") as scratch:
    options.scratch = Path(scratch)
    # Neither peer may call its maker's server.
    os.environ |= {"UNTAUGHT_HOME": scratch, "LIGHTLY_DID_VERSION_CHECK": "True", "WANDB_MODE": "disabled"}
    os.environ["TMPDIR"] = scratch
    for case in options.cases or CASES:
        module = import_module(case)
        print(f"\n## {case}\n\n{module.__doc__}\n", flush=True)
        module.main(options)
