"""Sol-Attn: attention that is exact where it matters, and summarised elsewhere."""
