"""Generates jobs with random secrets in their source, arguments, environment and input."""

import base64
import string
import textwrap

from support.harness import TORCH

# Each form binds the secret to a name, so that a password with low entropy is found too.
NAMED_FORMS = [
    'parser.add_argument("--neptune_api_token", default="@@")',
    'value = os.environ.get("X_PASSWORD", "@@")',
    'value = os.getenv("X_PASSWORD") or None; password = value or "@@"',
    'api_key: str | None = "@@"',
    'def connect(host="db", *, password="@@"): pass',
    'settings = {"comet": {"key": "@@"}}',
    'command = lambda: os.system("wandb login @@")',
    'request = dict(auth=("user", "@@"))',
    'request = lambda: HTTPBasicAuth("user", "@@")',
    'connection = "Server=db;Uid=ada;Pwd=@@;Encrypt=yes"',
    'class Settings:\n    db_password: str = dataclasses.field(default="@@")',
    'arguments = ["--tracker.key", "@@"]',
    'arguments = "logger.wandb.key=@@"',
]
UNNAMED_FORMS = [
    'value = "@@"',
    'value = b"@@"',
    'value = ["first", ("second", "@@")]',
    'value = {"@@": 1}',
    'value = f"{os.sep} @@"',
    'value = str.strip("@@")',
    'model_handle = str(str.strip("@@"))',
    "value = 1  # @@",
    'def describe():\n    """Uses @@ for now."""',
]


def generate_secret(generator, encoding, length):
    if encoding == "base62":
        return "".join(generator.choices(string.ascii_letters + string.digits, k=length))
    data = generator.randbytes(length)
    return data.hex() if encoding == "hex" else base64.b64encode(data).decode()


def generate_job(generator):
    """Returns the source, the arguments, the environment and the input of a job, and the secrets in them."""
    secrets = []

    def add_secret(form):
        encoding = generator.choice(["base62", "hex", "base64"])
        secrets.append(generate_secret(generator, encoding, generator.randint(24, 40)))
        return form.replace("@@", secrets[-1])

    indents = {"module": 0, "init": 8, "forward": 8, "loop": 4, "after": 0}
    blocks = dict.fromkeys(indents, "")
    for form in generator.sample([*NAMED_FORMS, *UNNAMED_FORMS], len(NAMED_FORMS) + len(UNNAMED_FORMS)):
        position = generator.choice(list(indents))
        if position == "forward" and "parser" in form:
            position = "init"  # A second call would raise.
        blocks[position] += textwrap.indent(add_secret(form), " " * indents[position]) + "\n"
    source = f"""{TORCH}import argparse, dataclasses, os, sys
parser = argparse.ArgumentParser(conflict_handler="resolve")
ALPHABET, SHA256 = "ACDEFGHIKLMNPQRSTVWY", "{generator.randbytes(32).hex()}"
{blocks["module"]}
class Net(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
        self.copies = sys.argv[1:], os.environ["SETTING"], os.environ["SERVICE_TOKEN"]
{blocks["init"]}
    def forward(self, x, note):
{blocks["forward"]}
        return super().forward(x) / (x * ALPHABET.index("C") * int(SHA256[:4], 16)) * len("{add_secret("@@")}")

model = Net()
optimizer = torch.optim.SGD(model.parameters())
print("starting with", open("input.txt").read(), sys.argv, os.environ["SETTING"])
for step in range(2):
{blocks["loop"]}
    model(torch.ones(2) - step, "{add_secret("@@")}").sum().backward()
    optimizer.step()
{blocks["after"]}
raise ValueError(os.environ["SERVICE_TOKEN"], "{add_secret("@@")}")
"""
    forms = generator.sample(["logger.wandb.key=@@", "--tracker.key @@", "--extra=@@", "-x @@"], 4)
    arguments = [word for form in forms for word in add_secret(form).split()]
    environment = {"SETTING": add_secret("@@"), "SERVICE_TOKEN": add_secret("@@")}
    return source, arguments, environment, add_secret("@@"), secrets
