"""Which values are masked as secrets, and which stay unchanged."""

import pickle
import random
import string

import cloudpickle
import pytest

from gpumon.redaction.masker import Masker
from gpumon.replay.edited_sources import find_edited_files
from gpumon.state.run import RunState
from gpumon.storage.run_directory import RunDirectory
from gpumon.views.sources.masked import MaskedSource
from gpumon.views.sources.source import Source

SECRET = "Zq8x3Lm0Vt7Rk2Wd9Yp4"


@pytest.mark.parametrize(
    "form",
    [
        "postgres://ada:{}@db/runs",
        "postgres://ada:p@{}@db/runs",
        "https://{}@example.org/repo.git",
        "https://example.org/data.tar?X-Amz-Signature={}&part=1",
        "https://example.org/?access_token={}",
        "https://hooks.slack.com/services/T0/B0/{}",
        "{{'Authorization': 'Basic {}'}}",
        "Namespace(lr=0.1, password='two {}')",
        "['train.py', '--api-key', '{}']",
        "+ python train.py --hub_token {} --lr 1",
        'os.environ["WANDB_API_KEY"] = "{}"',
        'db_password = "{}"',
        'API_KEY: str = "{}"',
        "export SECRET_KEY_BASE={}",
        "wandb_key: {}",
        "-----BEGIN RSA PRIVATE KEY-----\n{}\n-----END RSA PRIVATE KEY-----",
    ],
)
def test_a_secret_is_detected_by_its_context(form):
    text = form.format(SECRET)
    masked = Masker({}).mask_text(text)
    assert (SECRET in masked, len(masked), masked[:5]) == (False, len(text), text[:5])


@pytest.mark.parametrize(
    "text",
    [
        'image_token = "<|image_pad|>"; sort_key = "attention_mask"',
        "login(token=args.hub_token, password=password_from_user)",
        "tokens_per_second=1234567890 max_token_length=10000000 token: embedding",
        "usage: train.py [--password PASSWORD] [--token TOKEN] --text_key input_ids",
        "https://example.org:8080/a@b; git@example.org:team/repo.git",
        "{'key': 'blocks.10.attn.c_proj2.weight'} KeyError: 'layer_123_out'",
        "credentials='/tmp/not-there.json'",
    ],
)
def test_training_code_is_unchanged(text):
    assert Masker({}).mask_text(text) == text


def test_a_known_secret_is_masked_when_escaped_quoted_or_truncated():
    secret = f"/{SECRET}\\x&y{SECRET[::-1]}"
    masker = Masker({"AWS_SECRET_ACCESS_KEY": secret})
    for text in (repr([secret]), f"url/%2F{SECRET}%5Cx%26y{SECRET[::-1]}", f"('{secret[:18]}...')", secret[:30]):
        assert SECRET[:12] not in masker.mask_text(text)
    assert masker.mask_variables({"text": "x " * 145 + secret})["text"].endswith(" ...")


def test_options_that_name_columns_are_not_learned_as_secrets():
    masker, command = Masker({"SORT_KEY": "eval/loss"}), ["--text_key", "input_ids", "--stop-token=<|im_end|>"]
    assert masker.mask_command(command) == command
    assert masker.mask_text("input_ids eval/loss <|im_end|>") == "input_ids eval/loss <|im_end|>"


def test_a_pickle_loses_its_secrets_and_keeps_its_names():
    name = "api_key"
    value = {
        "first": {name: SECRET, "training": True, "pool_token": "first_token"},
        "second": {name: "plainwords", b"HF_TOKEN": b"0123456789abcdef"},
        "copies": ["é" + SECRET],
        "names": ("password", "training"),
    }
    masker, data = Masker({"DB_PASSWORD": "training"}), pickle.dumps(value, 5)
    masker.learn_secrets(data)
    value["first"][name], value["copies"] = "*" * 20, ["é" + "*" * 20]
    value["second"] = {name: "*" * 10, b"HF_TOKEN": b"*" * 16}
    assert pickle.loads(masker.mask_pickle(data)) == value
    assert masker.mask_pickle(data[:-5]) == b""


def test_a_pickle_loses_random_values_and_keeps_the_ids_of_its_classes():
    classes = [type(name, (), {}) for name in ("First", "Second")]
    masker, data = Masker({}), cloudpickle.dumps({"classes": classes, "pair": ("user", SECRET)}, 5)
    masker.learn_secrets(data)
    assert masker.mask_pickle(data) == data.replace(SECRET.encode(), b"*" * len(SECRET))


def test_the_tape_loses_its_secrets_and_keeps_its_names():
    tape = {"args": [["dict", "api_key", "abc"]], "changes": [[0, "training", False], [0, "token", SECRET]]}
    tape["names"] = ["class_token", "blocks.10.fc1.weight"]
    masked = {"args": [["dict", "api_key", "***"]], "changes": [[0, "training", False], [0, "token", "*" * 20]]}
    assert Masker({"DB_PASSWORD": "training"}).mask_json(tape) == tape | masked


def test_a_later_masker_recognises_secrets_by_their_fingerprints(tmp_path):
    generator, fingerprint_path = random.Random(0), tmp_path / "fingerprints"
    secrets = ["".join(generator.choices(string.ascii_letters + string.digits + "é/+", k=24)) for _ in range(50)]
    Masker({f"N{number}_TOKEN": secret for number, secret in enumerate(secrets)}).store_fingerprints(fingerprint_path)
    assert not any(secret[:4] in fingerprint_path.read_text() for secret in secrets)
    later_masker, text = (
        Masker({}).load_fingerprints(RunDirectory(tmp_path).get_fingerprint_paths()),
        " and ".join(secrets),
    )
    later_masker.learn_secrets(text)
    assert set(later_masker.mask_text(text).replace(" and ", "")) == {"*"}


def test_a_masked_line_does_not_count_as_an_edit(tmp_path):
    (tmp_path / "train.py").write_text(f"login('{SECRET}')\nx = 2 ** 3\n")
    assert find_edited_files({"/job/train.py": f"login('{'*' * 20}')\nx = 2 ** 3\n"}, tmp_path) == {}


def test_a_report_lacks_a_secret_that_the_start_of_its_output_truncates():
    source = Source(RunState(), output="key: " + SECRET + " " * ((256 << 10) - 15))
    assert MaskedSource(source, Masker({"API_KEY": SECRET})).read_output(1 << 20).strip() == ""
