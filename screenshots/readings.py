"""The job in the screenshots, for torchrun: a small transformer classifies sensor traces. A late sample has a NaN."""

import math

import torch
from torch import distributed, nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler

STEPS, BATCH, LENGTH, CLASSES = 900, 32, 24, 6
BROKEN_SAMPLE = (STEPS - 40) * BATCH + 11


class Traces(Dataset):
    def __len__(self):
        return STEPS * BATCH

    def __getitem__(self, index):
        label = index * 7919 % 104729 % CLASSES
        noise = torch.randn(LENGTH, generator=torch.Generator().manual_seed(index))
        trace = torch.sin(torch.arange(LENGTH) * (label + 2) * math.pi / LENGTH) + 1.1 * noise
        if index == BROKEN_SAMPLE:
            trace[9] = math.nan
        return {"trace": trace, "label": label}


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.attention = nn.MultiheadAttention(width, 4, batch_first=True)
        self.norm = nn.LayerNorm(width)
        self.mlp = nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))

    def forward(self, x):
        x = x + self.attention(x, x, x, need_weights=False)[0]
        return x + self.mlp(self.norm(x))


class Classifier(nn.Module):
    def __init__(self, width=48):
        super().__init__()
        self.embed = nn.Linear(1, width)
        self.positions = nn.Parameter(0.3 * torch.randn(LENGTH, width))
        self.blocks = nn.Sequential(*(Block(width) for _ in range(3)))
        self.head = nn.Linear(width, CLASSES)

    def forward(self, trace):
        return self.head(self.blocks(self.embed(trace[..., None]) + self.positions).mean(1))


def train():
    torch.manual_seed(0)
    distributed.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(Classifier())
    sampler = DistributedSampler(Traces(), shuffle=False)
    loader = DataLoader(Traces(), BATCH // distributed.get_world_size(), sampler=sampler, num_workers=2)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=STEPS)
    for step, batch in enumerate(loader):
        guess = torch.distributions.Categorical(logits=model(batch["trace"]), validate_args=False)
        loss = -guess.log_prob(batch["label"]).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        accuracy = (guess.sample() == batch["label"]).float().mean()
        if step % 20 == 0 and distributed.get_rank() == 0:
            print(f"step {step:4}   loss {loss.item():.3f}   accuracy {accuracy:.0%}", flush=True)


if __name__ == "__main__":
    train()
