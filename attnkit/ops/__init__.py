"""The public calls: input checks, autograd and torch.library operators."""
