"""lmtheory's standard transformer in PyTorch, with learned positions and 4 heads."""

from torch import nn
from torch.nn import functional


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norms = nn.ModuleList([nn.LayerNorm(width, bias=False) for _ in range(2)])
        self.inward = nn.Linear(width, 3 * width, bias=False)
        self.outward = nn.Linear(width, width, bias=False)
        self.feed = nn.Sequential(
            nn.Linear(width, 4 * width), nn.ReLU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        heads = self.inward(self.norms[0](x)).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.outward(mixed.transpose(1, 2).flatten(2))
        return x + self.feed(self.norms[1](x))


class Transformer(nn.Module):
    def __init__(self, vocab_size, rows, width, depth):
        super().__init__()
        self.embedding, self.places = nn.Embedding(vocab_size + 1, width), nn.Embedding(rows, width)
        self.body = nn.Sequential(
            *(Block(width) for _ in range(depth)),
            nn.LayerNorm(width, bias=False),
            nn.Linear(width, vocab_size, bias=False),
        )

    def forward(self, batch):
        """The logits of each token, from those before it."""
        inputs = functional.pad(batch[:, :-1], (1, 0), value=self.embedding.num_embeddings - 1)
        return self.body(self.embedding(inputs) + self.places.weight)


def update(model, optimizer, batch):
    loss = functional.cross_entropy(model(batch).flatten(0, 1), batch.flatten())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss
