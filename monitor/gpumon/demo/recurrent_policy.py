"""A recurrent policy learns to remember a cue, by REINFORCE on padded episodes.

Late in training one episode ends before its first step. Its mean loss is 0 / 0, the update propagates the NaN to
the weights, and the job fails one update later with an error about a probability tensor.
"""

import torch
from torch import nn
from torch.distributions import Categorical

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HORIZON, EPISODES, CUES = 24, 64, 4
UNLUCKY_UPDATE = 600


class Policy(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.memory = nn.LSTM(CUES, 64)
        self.head = nn.Linear(64, CUES)

    def forward(self, observations: torch.Tensor) -> torch.Tensor:
        hidden, _ = self.memory(observations)
        return torch.softmax(self.head(hidden), dim=-1)


def new_episodes(update: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The cue shows on the first step only. Each later step pays 1 for naming it."""
    cues = torch.randint(CUES, (EPISODES,))
    observations = 0.1 * torch.randn(HORIZON, EPISODES, CUES)
    observations[0] += nn.functional.one_hot(cues, CUES)
    lengths = torch.randint(4, HORIZON, (EPISODES,))
    if update == UNLUCKY_UPDATE:
        lengths[5] = 0
    mask = (torch.arange(HORIZON)[:, None] < lengths).float()
    return observations.to(DEVICE), cues.to(DEVICE), mask.to(DEVICE)


def train() -> None:
    torch.set_num_threads(1)  # The tensors are small, so more threads would only busy-wait on a loaded machine.
    torch.manual_seed(0)
    policy = Policy().to(DEVICE)
    optimizer = torch.optim.Adam(policy.parameters(), 1e-3)
    for update in range(2 * UNLUCKY_UPDATE):
        observations, cues, mask = new_episodes(update)
        choice = Categorical(probs=policy(observations), validate_args=False)
        actions = choice.sample()
        rewards = (actions == cues).float()
        per_step = -choice.log_prob(actions) * (rewards - rewards.mean()) * mask
        per_episode = per_step.sum(0) / mask.sum(0)
        optimizer.zero_grad()
        per_episode.mean().backward()
        nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
        optimizer.step()
        if update % 25 == 0:
            print(f"update {update:4}   reward per step {(rewards * mask).sum() / mask.sum():.2f}", flush=True)


if __name__ == "__main__":
    train()
