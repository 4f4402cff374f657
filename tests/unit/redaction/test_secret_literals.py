"""Secrets in source literals, arguments, the environment and output are masked."""

import ast
import json
import random

import pytest

from gpumon.redaction.masker import Masker
from support.secret_jobs import NAMED_FORMS, UNNAMED_FORMS, generate_job, generate_secret

RANDOM_SECRET = "madeUp9f3Kq72LmZx01"
ORDINARY_SOURCE = """
name = "meta-llama/Llama-3.1-8B-Instruct"
model = load(hf_token, "Qwen/Qwen2.5-VL-7B-Instruct", revision="607a30d783dfa663caf39e06633721c8d4cfcd7e")
architectures = ["GPTNeoXForCausalLM", "Qwen2_5_VLForConditionalGeneration", "laion2b_s34b_b79k"]
repository, MD5 = "LiquidAI/LFM2-VL-1.6B", "9e107d9d372bb6826bd81d3542a419d6"
run = "vit_b16_lr3e-4_bs256_wd0p1_ep300"
weights = torch.load("/data/checkpoints/9f86d081884c7d659a2feaa0c55ad015/Zq8x3Lm0Vt7Rk2Wd9Yp4.pt")
url = "https://download.pytorch.org/models/resnet50-0676ba61.pth"
CHECKPOINTS = {"base": "ed3a0b6b1c0edf879ad9b11b1af5a0e6ab5db9205f891f668f8b0e6c6326e34e"}
check_integrity(path, "c58f30108f718f92721af3b95e74349a")
assert compute_digest(data) == "9ecf779972d90ba49c06d968637d720dd632c55b"
SAMPLE_IDS = ["Hs7dK2pQx9LmB4vTz1Rc", "Wn3bY8fJq5XcV0gLp6Dk"]
pad_token, image_token = "<|endoftext|>", "<|reserved_special_token_250|>"
parser.add_argument("--eos_token", default="</s>", help="the password of the tokenizer, in a sense")
monitor_key = "val/top-1-accuracy"
alphabets = "ACDEFGHIKLMNPQRSTVWY", "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"
api_key = os.environ["SERVICE_2024_API_KEY"] or config.get("api_key")
connection = f"Server=db;Pwd={password};" + "Uid=ada;Pwd=%s;"
symbol = "_ZN2at6native13gpu_kernel_implIZZZNS0_"
"""


@pytest.mark.parametrize(
    ("form", "secret"),
    [(form, secret) for form in NAMED_FORMS for secret in (RANDOM_SECRET, "Tr0ub4dor!3")]
    + [
        (form, secret)
        for form in UNNAMED_FORMS
        for secret in (RANDOM_SECRET, "5d41402abc4b2a76b9719d911017c592aaf4c61d")
    ],
)
def test_only_the_secret_is_masked_in_source(form, secret):
    assert Masker({}).mask_source(form.replace("@@", secret)) == form.replace("@@", "*" * len(secret))


@pytest.mark.parametrize(
    "literal", ['"hunter2"', '"correct horse battery"', '"Zq8x3Lm0" "Vt7Rk2Wd"', '"Zq8x" + "3Lm0"']
)
def test_a_password_is_masked_in_its_source_and_as_a_value(literal):
    masker, value = Masker({}), eval(literal)
    masked = masker.mask_source(f'session = login("ada", {literal})')
    assert set(masked.removeprefix('session = login("ada", ')) <= set('"*+ )')
    assert masker.mask_json({"args": [value]}) == {"args": ["*" * len(value)]}


def test_ordinary_literals_are_unchanged():
    assert Masker({}).mask_source(ORDINARY_SOURCE) == ORDINARY_SOURCE


def test_a_password_that_equals_an_identifier_leaves_the_source_valid():
    source = "if self.training:\n    print('training')\n"
    assert Masker({"DB_PASSWORD": "training"}).mask_source(source) == source.replace("'training'", "'********'")


def test_source_with_unknown_syntax_is_masked_as_text():
    assert RANDOM_SECRET not in Masker({}).mask_source(f"future syntax\nvalue = '{RANDOM_SECRET}'")


@pytest.mark.parametrize("arguments", ["logger.wandb.key=@@", "--tracker.key @@", "--tracker.key=@@", "login @@"])
@pytest.mark.parametrize("secret", [RANDOM_SECRET, "Tr0ub4dor!3"])
def test_dotted_options_are_masked(arguments, secret):
    assert Masker({}).mask_command(arguments.replace("@@", secret).split()) == (
        arguments.replace("@@", "*" * len(secret)).split()
    )


def test_ordinary_arguments_and_ids_are_unchanged():
    command = ["data.key=input_ids", "--revision", "607a30d783dfa663caf39e06633721c8d4cfcd7e", "--sort.key", "val/loss"]
    generator = random.Random(0)
    document = {"command": command, "args": [generate_secret(generator, "base62", 24) for _ in range(8)]}
    masker = Masker({})
    masker.learn_secrets(document)
    assert masker.mask_json(document) == document


@pytest.mark.parametrize("seed", range(30))
def test_random_secrets_are_masked_in_generated_source(seed):
    source, arguments, environment, printed, secrets = generate_job(random.Random(seed))
    masker = Masker(environment)
    masked_source = masker.mask_source(source)
    masked = json.dumps(
        [masked_source, masker.mask_command(arguments), masker.mask_json([printed, *environment.values()])]
    )
    assert [secret for secret in secrets if secret[:12] in masked or secret[-12:] in masked] == []
    assert [type(node) for node in ast.walk(ast.parse(masked_source))] == [
        type(node) for node in ast.walk(ast.parse(source))
    ]
