"""The manual's code blocks, and how its commands are made small enough for a test."""

import re
import shlex

from support import ROOT

PAGES = {page.name: page for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}

# What starts an untaught command in a line, and the verb if that is implied.
STARTS = {r"\buntaught (?=[a-z-]+\b)(?!untaught)": "", r"-m stand_in ": "", r"deploy/slurm\.sbatch ": "pretrain "}
# A cluster's paths become local ones.
PATHS = {r"^/(data|shared)/images$|^/data$": "images", r"^/(shared/runs|shared|runs)/|^s3://bucket/": "elsewhere/"}
OF_A_CLUSTER = ("--address", "--workers", "--zero")
OF_LENGTH = ("--epochs", "--max-steps", "--time", "--batch-size", "--seeds")
TINY_VIT = ["--set=backbone.depth=1", "--set=backbone.embed_dim=32", "--set=backbone.num_heads=2"]
PROTOCOLS_THAT_TRAIN = ("finetune", "detect", "segment")


def blocks(page):
    """Each fenced block's language and text, in order."""
    return re.findall(r"^```(\w+)\n(.*?)^```", PAGES[page].read_text(), re.DOTALL | re.MULTILINE)


def first_block(page, language):
    return next(text for kind, text in blocks(page) if kind == language)


def untaught_commands(script):
    """The arguments of each untaught command in a shell script, whichever program starts it."""
    for line in script.replace("\\\n", " ").splitlines():
        line = line.partition(" # ")[0].strip()
        if line.startswith("ray exec"):
            line = shlex.split(line)[-1]
        for start, verb in STARTS.items():
            if found := re.search(start, line):
                yield shlex.split(verb + line[found.end() :])


def without(arguments, *options):
    """Removes these options and their values."""
    dropped = {at + offset for at, word in enumerate(arguments) if word in options for offset in (0, 1)}
    return [word for at, word in enumerate(arguments) if at not in dropped]


def shrunk(arguments):
    """The command for one process on this machine, and a few steps."""
    verb = arguments[0]
    if verb == "plan":
        return arguments
    words = [word for word in without(arguments, *OF_A_CLUSTER, *OF_LENGTH) if word != "--detach"]
    words = [re.sub(r"^gpu_type=.*", "device=cpu", re.sub(r"@\d+$", "@2", word)) for word in words]
    for pattern, local in PATHS.items():
        words = [re.sub(pattern, local, word) for word in words]
    if verb in ("pretrain", "compare", "evaluate"):
        words.append("--set=tracking=none")
    if verb == "pretrain" or (verb == "evaluate" and arguments[1] in PROTOCOLS_THAT_TRAIN):
        words += ["--max-steps=3", "--batch-size=8"]
    if verb == "pretrain" and "--config" in words:
        words += ["--image-size=28", *(TINY_VIT if "mae-vit-h" in words else ["--backbone=convnet_tiny"])]
    if verb == "pretrain" and {"--init", "adapt"} & set(words) and "--image-size" not in words:
        words.append("--image-size=28")  # Pretrained weights would bring their own, of 224 px.
    if verb == "evaluate" and "--image-size" in words:
        words = [*without(words, "--image-size"), "--image-size=28"]
    if (verb == "pretrain" and "--tile" in words) or (verb == "curate" and not words[1].endswith(".npy")):
        words.append("--image-size=28")
    if verb == "compare":
        length = ["--time=1s"] if "--time" in arguments else ["--max-steps=2"]
        words = [*words, *length, "--backbone=convnet_tiny", "--batch-size=8", "--no-baselines"]
    return words


def shrunk_python(code):
    code = re.sub(r'\binit="[^"]+"|\bmethod="adapt"(?![^()]*\binit=)', r"\g<0>, image_size=28", code)
    return re.sub(r'epochs=\d+|\btime="\w+"', "epochs=1", code)
