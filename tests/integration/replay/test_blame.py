"""Which op, line and sample a fault is attributed to."""

from support.harness import LOOP, assert_reproduced


def test_a_mask_is_not_blamed_but_a_fully_masked_row_is(workspace):
    outcome = workspace.run_training(
        """
model = nn.Linear(4, 4)
def loss(step):
    scores = model(torch.randn(3, 4)).masked_fill(torch.arange(4) < (4 if step == 5 else 2), float("-inf"))
    torch.tensor([0.0]).log()
    return scores.softmax(-1).square().sum()
"""
        + LOOP
    )
    assert_reproduced(outcome, "nonfinite-forward", "softmax")


def test_a_job_that_raises_on_its_own_nan_check_gets_the_origin(workspace):
    outcome = workspace.run_training(
        """
model = nn.Linear(4, 4)
def loss(step):
    value = (model(torch.randn(4)) * 0 + 3 - step).sqrt().sum() if step == 5 else model(torch.ones(4)).sum()
    assert not value.isnan(), "the loss is NaN"
    return value
"""
        + LOOP
    )
    assert_reproduced(outcome, "nonfinite-forward", ".sqrt()", exact=None)
    assert "AssertionError" in outcome.verdict["consequences"][0]["summary"]


def test_a_bad_token_is_traced_to_its_sample_through_workers(workspace):
    outcome = workspace.run_training(
        """
        tokens = torch.randint(50, (64, 5))
        tokens[37, 2] = 77
        model = nn.Sequential(nn.Embedding(50, 4), nn.Linear(4, 1))
        optimizer = torch.optim.SGD(model.parameters())
        for batch in torch.utils.data.DataLoader(tokens, 8, True, num_workers=2, multiprocessing_context="fork"):
            model(batch).sum().backward()
            optimizer.step()
        """
    )
    assert_reproduced(outcome, "index-range", "model(batch)", exact=None)
    assert (outcome.cause["sample"], outcome.cause["module"]) == (37, "0")
    assert outcome.cause["summary"] == "index 77 is out of range for a table of 50"


def test_a_negative_scale_is_blamed_where_the_distribution_was_built(workspace):
    outcome = workspace.run_training(
        """
model = nn.Linear(4, 4)
def loss(step):
    policy = torch.distributions.Normal(model(torch.ones(4)), torch.ones(4) * (4.5 - step), validate_args=False)
    return -policy.log_prob(torch.zeros(4)).sum() + policy.sample().sum() * 0
"""
        + LOOP
    )
    assert_reproduced(outcome, "bad-distribution", "policy = ", exact=None)


def test_an_index_fault_in_an_inductor_kernel_is_traced_to_the_users_line(workspace):
    outcome = workspace.run_training(
        """
        @torch.compile
        def look_up(rows, table):
            return nn.functional.embedding(rows, table).sin()
        look_up(torch.tensor([1, 77]), torch.ones(4, 8, requires_grad=True))
        """
    )
    assert_reproduced(outcome, "index-range", "embedding(rows", exact=None)


def test_a_bad_label_keeps_its_sample_when_the_batch_is_reordered_and_flattened(workspace):
    outcome = workspace.run_training(
        """
        labels = torch.zeros(24, 5, dtype=torch.int64)
        labels[13, 2] = 3
        model = nn.Embedding(4, 3)
        for tokens, label in torch.utils.data.DataLoader(list(zip(torch.full((24, 5), 3), labels)), 8):
            nn.functional.cross_entropy(model(tokens[torch.randperm(8)]).flatten(0, 1), label.flatten()).backward()
        """
    )
    assert (outcome.cause["kind"], outcome.cause["sample"]) == ("index-range", 13)


def test_a_target_too_long_for_ctc_is_explained(workspace):
    outcome = workspace.run_training(
        """
        model = nn.Linear(5, 6)
        optimizer, scores = torch.optim.SGD(model.parameters()), model(torch.randn(9, 2, 5)).log_softmax(-1)
        nn.CTCLoss()(scores, torch.tensor([[1, 2, 3]] * 2), torch.tensor([9, 2]), torch.tensor([3, 3])).backward()
        optimizer.step()
        """
    )
    assert "sequence 1: its target has 3 labels, and its input 2 frames" in outcome.cause["evidence"][0]
